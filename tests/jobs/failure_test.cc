// Jobs that lose a process, or are told to end.
#include <algorithm>
#include <csignal>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "tests/support/line_job.h"

namespace blockmap::test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using namespace std::chrono_literals;

struct Loss {
  std::string victim;
  int signal = 0;
  std::string mode = "sync";
};

std::string LossName(const ::testing::TestParamInfo<Loss>& info) {
  const Loss& loss = info.param;
  return absl::StrCat(loss.mode, "_", absl::StrReplaceAll(loss.victim, {{" ", ""}}),
                      loss.signal == SIGSTOP ? "_stopped" : "_killed");
}

void PrintTo(const Loss& loss, std::ostream* out) { *out << LossName({loss, 0}); }

class LostProcess : public LineJob, public ::testing::WithParamInterface<Loss> {};

TEST_P(LostProcess, IsNamedByAllTheOthersInTime) {
  const Loss& loss = GetParam();
  Plan(3, 2, {{"--mode", loss.mode}});
  ASSERT_NO_FATAL_FAILURE(StartEndlessJob({{"--failure-timeout", "3s"}}));
  const auto victim = processes_.extract(loss.victim);
  victim.mapped()->Signal(loss.signal);
  const auto start = std::chrono::steady_clock::now();
  ExpectAllFail(HasSubstr(loss.victim));
  // Room for a busy machine, but less than the default timeout.
  EXPECT_LT(std::chrono::steady_clock::now() - start, 8s);
  EXPECT_FALSE(std::filesystem::exists(weights_));
}

INSTANTIATE_TEST_SUITE_P(, LostProcess,
                         ::testing::Values(Loss{"pserver 0", SIGKILL}, Loss{"pserver 2", SIGKILL},
                                           Loss{"trainer 1", SIGKILL}, Loss{"pserver 0", SIGSTOP},
                                           Loss{"pserver 2", SIGSTOP}, Loss{"trainer 1", SIGSTOP},
                                           Loss{"pserver 1", SIGTERM, "async"},
                                           Loss{"pserver 0", SIGSTOP, "async"}),
                         LossName);

// An orphan stays a zombie if the container's first process collects none.
bool AllAreGone(const std::vector<pid_t>& pids) {
  return std::ranges::all_of(pids, [](pid_t pid) {
    const absl::StatusOr<std::string> stat = ReadFile(absl::StrCat("/proc/", pid, "/stat"));
    return !stat.ok() || absl::StrContains(*stat, ") Z ");
  });
}

using FailingJob = LineJob;

TEST_F(FailingJob, ASignalToTheSupervisorLeavesNoProcessAndFreesTheFolder) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGKILL}) {
    SCOPED_TRACE(signal);
    const std::unique_ptr<Process> train = StartEndlessTraining({{"--start-over", kOn}});
    const std::vector<pid_t> children = ChildrenOf(train->pid());
    ASSERT_EQ(children.size(), 4);
    train->Signal(signal);
    const Outcome outcome = train->Wait();
    EXPECT_EQ(outcome.status, 128 + signal);
    if (signal == SIGKILL) {
      EXPECT_TRUE(Eventually([&] { return AllAreGone(children); }));
    } else {
      EXPECT_TRUE(AllAreGone(children));
      EXPECT_THAT(LastLine(outcome.err), HasSubstr("the job was ended by SIG"));
    }
    EXPECT_FALSE(std::filesystem::exists(weights_));
  }
}

TEST_F(FailingJob, TrainNamesTheProcessAtFaultAndLeavesNone) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    const std::unique_ptr<Process> train = StartEndlessTraining({{"--failure-timeout", "2s"}});
    const std::vector<pid_t> children = ChildrenOf(train->pid());
    ASSERT_EQ(children.size(), 4);
    ASSERT_EQ(kill(children[signal == SIGKILL ? 1 : 3], signal), 0);
    const Outcome outcome = train->Wait();
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, HasSubstr(signal == SIGKILL ? "blockmap: pserver 1 was killed by SIGK"
                                                         : "blockmap: trainer 1 was stopped"));
    EXPECT_EQ(outcome.out, "");
    EXPECT_TRUE(AllAreGone(children));
  }
}

TEST_F(FailingJob, AGradientThatIsNotFiniteNamesVariableTrainerAndStep) {
  std::vector<Sample> samples = samples_;
  float& target = samples[4 * kBatchSize - 1].y;  // The last of the fourth batch.
  const auto names_all = AllOf(ContainsRegex("'out_[wb]'"), HasSubstr("trainer 1"),
                               HasSubstr("step 4"), ContainsRegex("NaN|finite"));

  target = std::numeric_limits<float>::quiet_NaN();
  Plan(2, 2);
  for (int j : {0, 1}) StartPserver(j);
  for (int i : {0, 1}) StartTrainer(i, {{"--data", Feed(absl::StrCat("nan", i), samples)}});
  ExpectAllFail(names_all);

  target = std::numeric_limits<float>::max();  // Finite, unlike its gradient.
  samples[4 * kBatchSize - 1].x.fill(1000);
  const Outcome outcome = Train({{"--data", Feed("huge", samples)}});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(LastLine(outcome.err), names_all);
  EXPECT_FALSE(std::filesystem::exists(weights_));
}

}  // namespace
}  // namespace blockmap::test
