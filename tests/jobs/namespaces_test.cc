// A job on two hosts, which are network namespaces that the test makes and joins by a cable.
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <functional>
#include <thread>

#include "absl/strings/str_format.h"
#include "base/files.h"
#include "base/log.h"
#include "base/status.h"
#include "tests/support/line_job.h"

namespace blockmap::test {
namespace {

using ::testing::ContainsRegex;

FileDescriptor CurrentNetwork() {
  return FileDescriptor(open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC));
}

// The namespaces have no names, so they vanish with the test however it ends.
class TwoHosts : public LineJob {
 protected:
  static constexpr const char* kPservers = "192.0.2.1:6170,192.0.2.2:6170";

  void SetUp() override {
    for (int host : {0, 1}) {
      if (unshare(CLONE_NEWNET) != 0) {
        GTEST_SKIP() << "making network namespace " << host << " needs CAP_SYS_ADMIN";
      }
      hosts_.push_back(CurrentNetwork());
      CHECK_EQ(setns(home_.get(), CLONE_NEWNET), 0);
    }
    if (!Ip(0, absl::StrFormat("link add cable type veth peer name cable netns /proc/%d/fd/%d",
                               getpid(), hosts_[1].get()))) {
      GTEST_SKIP() << "joining namespaces needs iproute2, CAP_NET_ADMIN and the veth driver";
    }
    for (int host : {0, 1}) {
      ASSERT_TRUE(Ip(host, absl::StrFormat("address add 192.0.2.%d/24 dev cable", host + 1)));
      ASSERT_TRUE(Ip(host, "link set cable up"));
      ASSERT_TRUE(Ip(host, "link set lo up"));
    }
    Plan(2, 2, {{"--pservers", kPservers}});
  }

  // The processes that `action` starts stay on that host.
  void On(int host, const std::function<void()>& action) const {
    CHECK_EQ(setns(hosts_[host].get(), CLONE_NEWNET), 0);
    action();
    CHECK_EQ(setns(home_.get(), CLONE_NEWNET), 0);
  }

  bool Ip(int host, const std::string& arguments) const {
    int status = -1;
    On(host, [&] { status = std::system(("ip " + arguments).c_str()); });
    return status == 0;
  }

 private:
  FileDescriptor home_ = CurrentNetwork();
  std::vector<FileDescriptor> hosts_;
};

TEST_F(TwoHosts, TrainAsOneProcess) {
  const std::string credentials = scratch_ / "job.pem";
  ASSERT_EQ(RunBlockmap({"credentials", credentials}).status, 0);
  const std::string variable = "BLOCKMAP_CREDENTIALS=" + credentials;
  On(0, [&] {
    StartPserver(0, {{"--index", ""}}, {"POD_IP=192.0.2.1", variable});
    StartTrainer(0, {}, {variable});
  });
  On(1, [&] {
    StartPserver(1, {{"--listen", "0.0.0.0:6170"}}, {variable});
    StartTrainer(1, {}, {variable});
  });
  ExpectAllSucceed();
  ExpectWeightsOfOneProcess();
}

TEST_F(TwoHosts, ATrainerThatIsGivenThePserversPortDoesNotTakeItselfForIt) {
  const auto call_from = [](const char* ports) {
    return !(std::ofstream("/proc/sys/net/ipv4/ip_local_port_range") << ports << std::flush).fail();
  };
  bool can_choose = false;
  On(0, [&] { can_choose = call_from("6170 6171"); });
  if (!can_choose) GTEST_SKIP() << "a namespace's range of ports cannot be set here";
  Plan(1, 1, {{"--pservers", "127.0.0.1:6170"}});
  On(0, [&] {
    StartTrainer(0);
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    call_from("40000 50000");
    StartPserver(0);
  });
  ExpectAllSucceed();
}

TEST_F(TwoHosts, EachNameTheOtherWhenTheCableIsCut) {
  for (int host : {0, 1}) {
    On(host, [&] {
      StartPserver(host, {{"--insecure", kOn}, {"--failure-timeout", "3s"}});
      StartTrainer(host, {{"--failure-timeout", "3s"}, {"--steps", kEndless}});
    });
  }
  ASSERT_TRUE(Logs(*processes_.at("trainer 0"), "step: "));
  ASSERT_TRUE(Ip(0, "link set cable down"));
  for (const auto& [name, outcome] : WaitForAll()) {
    EXPECT_EQ(outcome.status, 1) << name;
    EXPECT_THAT(LastLine(outcome.err),
                ContainsRegex(name.ends_with('0') ? "(pserver|trainer) 1" : "(pserver|trainer) 0"));
  }
}

}  // namespace
}  // namespace blockmap::test
