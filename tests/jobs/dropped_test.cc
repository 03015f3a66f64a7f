// Real connections that a proxy of the test's own breaks, also while they are being made again.
#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "base/log.h"
#include "tests/support/line_job.h"

namespace blockmap::test {
namespace {

// Carries one connection at a time, and closes each once so many bytes have come from the pserver.
class BreakingProxy {
 public:
  BreakingProxy(const std::string& pserver, std::vector<int64_t> limits)
      : target_{AF_INET,
                htons(std::stoi(launcher::SplitEndpoint(pserver).port)),
                {htonl(INADDR_LOOPBACK)}},
        limits_(std::move(limits)) {
    CHECK_EQ(listen(port_.sockets[0].get(), 16), 0);
    thread_ = std::thread(&BreakingProxy::Serve, this);
  }
  ~BreakingProxy() {
    shutdown(port_.sockets[0].get(), SHUT_RDWR);
    thread_.join();
  }

  const std::string& endpoint() const { return port_.endpoints[0]; }
  size_t connections() const { return connections_; }

 private:
  void Serve() {
    while (true) {
      const FileDescriptor caller(accept4(port_.sockets[0].get(), nullptr, nullptr, SOCK_CLOEXEC));
      const FileDescriptor callee(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
      if (caller.get() < 0) return;
      if (connect(callee.get(), reinterpret_cast<const sockaddr*>(&target_), sizeof target_) != 0)
        continue;
      const size_t number = connections_++;
      Carry(caller.get(), callee.get(),
            number < limits_.size() ? limits_[number] : int64_t{1} << 60);
    }
  }

  static void Carry(int caller, int callee, int64_t left) {
    std::array<pollfd, 2> ends = {{{caller, POLLIN}, {callee, POLLIN}}};
    std::array<char, 4096> bytes{};
    while (left > 0 && poll(ends.data(), 2, -1) > 0) {
      const bool is_answer = ends[1].revents != 0;
      const ssize_t count = is_answer
                                ? read(callee, bytes.data(), std::min(left, std::ssize(bytes)))
                                : read(caller, bytes.data(), bytes.size());
      if (count <= 0 ||
          send(is_answer ? caller : callee, bytes.data(), count, MSG_NOSIGNAL) != count)
        return;
      if (is_answer) left -= count;
    }
  }

  const launcher::ReservedPorts port_ = launcher::ReserveFreePorts(1).value();
  const sockaddr_in target_;
  const std::vector<int64_t> limits_;
  std::atomic<size_t> connections_ = 0;
  std::thread thread_;
};

using DroppedConnections = LineJob;

TEST_F(DroppedConnections, AreMadeAgainAtWhateverByteTheyBreak) {
  const std::vector<int64_t> limits = {60, 200, 700, 20, 60, 100, 150, 900, 260, 800, 60, 1000};
  Plan(1, 2);
  const BreakingProxy proxy(endpoints()[0], limits);
  StartPserver(0, {{"--transport", "tcp"}});
  StartTrainer(0, {{"--pservers", proxy.endpoint()}});
  StartTrainer(1);
  EXPECT_THAT(ExpectAllSucceed().at("pserver 0").err, ::testing::HasSubstr("trainer 0 is back"));
  EXPECT_GT(proxy.connections(), 7);
  ExpectWeightsOfOneProcess();
}

}  // namespace
}  // namespace blockmap::test
