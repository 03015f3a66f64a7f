// Nothing replaces the plan of a running job.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <array>
#include <csignal>
#include <thread>

#include "blockmap/transpile.h"
#include "plan/folder.h"
#include "tests/support/folder_state.h"
#include "tests/support/launched_job.h"
#include "tests/support/plans.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ContainerEq;
using ::testing::HasSubstr;

constexpr const char* kInUse = "a job is running on the plan in";

class RunningPlan : public LaunchedJob {
 protected:
  static absl::Status TranspileAnother(const fs::path& out) {
    return Transpile(FixturePath("line/main.pb"), FixturePath("line/startup.pb"),
                     {.pservers = "3", .trainers = 1}, out)
        .status();
  }

  static void ExpectHeld(const fs::path& folder) {
    const std::string fingerprint = ReadBlockMap(folder).value().fingerprint;
    const Outcome outcome = RunBlockmap({"transpile", FixturePath("line/main.pb"), "--startup",
                                         FixturePath("line/startup.pb"), "--pservers=3",
                                         "--trainers=1", "--out", folder});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(kInUse));
    EXPECT_THAT(TranspileAnother(folder).ToString(), HasSubstr(kInUse));
    EXPECT_EQ(ReadPlan(folder).value().map.fingerprint, fingerprint);
  }

  static void ExpectFreed(const fs::path& folder) {
    EXPECT_TRUE(Eventually([&] { return TranspileAnother(folder).ok(); }));
  }
};

TEST_F(RunningPlan, TrainHoldsItUntilItIsKilled) {
  const std::unique_ptr<Process> train = StartEndlessTraining();
  ExpectHeld(run_);
  EXPECT_THAT(Launch({"true"}, {{"--log-dir", run_}}).err, HasSubstr("another job"));
  train->Signal(SIGKILL);
  ExpectFreed(run_);
}

// Its commands are not ours, so the launcher alone holds the plans.
TEST_F(RunningPlan, LaunchHoldsTheGivenOneAndItsBoundCopy) {
  Process launch(LaunchWords(Script("echo $$ >$0/trainer; exec sleep 1000"),
                             {{"--pserver-command", "sleep 1000"}, {"--trainers", "1"}}));
  ProcessIn("trainer");
  ExpectHeld(run_);
  ExpectHeld(logs_ / "bound_plan");
  EXPECT_THAT(Train().err, HasSubstr(kInUse));
  EXPECT_EQ(Launch({"true"}, {{"--log-dir", scratch_ / "second"}}).status, 0);
  EXPECT_EQ(TranspileAnother(logs_), absl::OkStatus());
  launch.Signal(SIGKILL);
  ExpectFreed(run_);
  ExpectFreed(logs_ / "bound_plan");
}

TEST_F(RunningPlan, LaunchCanRunTheBoundCopyOfAnEarlierJob) {
  ASSERT_EQ(Launch({"true"}).status, 0);
  EXPECT_EQ(Launch({"true"}, {{"--plan", logs_ / "bound_plan"}}).status, 0);
}

TEST_F(RunningPlan, APserverStartedByHandHoldsItAndAddsNoFile) {
  const auto before = FolderState(run_);
  ASSERT_TRUE(Logs(StartPserver(1), "listening on"));
  ExpectHeld(run_);
  EXPECT_THAT(Train().err, HasSubstr(kInUse));
  EXPECT_THAT(FolderState(run_), ContainerEq(before));
  processes_.at("pserver 1")->Signal(SIGKILL);
  ExpectFreed(run_);
}

TEST_F(RunningPlan, EachMachineMayWriteTheSamePlanAgain) {
  ASSERT_TRUE(Logs(StartPserver(0), "listening on"));
  const auto before = FolderState(run_);
  blockmap::Plan same = ReadPlan(run_).value();
  EXPECT_EQ(WritePlan(same, run_), absl::OkStatus());
  EXPECT_THAT(FolderState(run_), ContainerEq(before));
  ExpectHeld(run_);
}

// A seccomp filter holds for the thread that sets it, and for the processes that it starts.
void FailEveryFlock() {
  std::array<sock_filter, 4> steps = {{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                       {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, SYS_flock},
                                       {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | ENOLCK},
                                       {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW}}};
  const sock_fprog filter = {steps.size(), steps.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
}

TEST_F(RunningPlan, JobsRunOnAFileSystemWithoutLocks) {
  std::thread([&] {
    ASSERT_NO_FATAL_FAILURE(FailEveryFlock());
    for (const Outcome& outcome : {Train(), Launch(Trainer())}) {
      EXPECT_EQ(outcome.status, 0) << outcome.err;
    }
    ExpectWeightsOfOneProcess();
    EXPECT_EQ(TranspileAnother(run_), absl::OkStatus());
  }).join();
}

}  // namespace
}  // namespace blockmap::test
