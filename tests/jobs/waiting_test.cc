// Who waits for a slow trainer in each mode, and how a user finds that out.
#include <csignal>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/line_job.h"

namespace blockmap::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;
using namespace std::chrono_literals;

class Waiting : public LineJob {
 protected:
  // What `blockmap status` prints, once that holds `text`.
  std::string StatusWith(const std::string& text) const {
    Outcome status;
    EXPECT_TRUE(Eventually([&] {
      status = RunBlockmap({"status", run_});
      return status.status == 0 && absl::StrContains(status.out, text);
    })) << status.out;
    return status.out;
  }

  // Trainer 0 then has every sample of `samples_`, in batches of kBatchSize.
  static FlagValues AllTheData() {
    return {
        {"--own-data", kOn}, {"--batch-size", absl::StrCat(2 * kBatchSize)}, {"--log-every", "1"}};
  }
};

TEST_F(Waiting, ASlowTrainerIsNotDeadAndLogsAndStatusNameIt) {
  Plan(2, 2);
  FlagValues flags = AllTheData();
  flags["--failure-timeout"] = "2s";
  StartTrainer(0, flags);
  for (int j : {0, 1}) StartPserver(j, {{"--failure-timeout", "2s"}});
  const std::unique_ptr<Client> slow = ConnectAs(1, {.failure_timeout = 2s});
  std::this_thread::sleep_for(6s);
  for (const auto& [name, process] : processes_) {
    ASSERT_TRUE(Logs(*process, name + ": step 1: waiting ")) << name;
    EXPECT_THAT(LastLine(process->ErrSoFar()), ::testing::EndsWith(" s for trainer 1")) << name;
  }
  const std::string status = StatusWith("trainer 1");
  for (const std::string& endpoint : endpoints()) {
    EXPECT_THAT(status, ContainsRegex(endpoint + ": [^\n]*step 1[^\n]*trainer 1"));
  }
  EXPECT_EQ(RunBlockmap({"status", absl::StrJoin(endpoints(), ",")}).status, 0);
  EXPECT_EQ(slow->Close(), absl::OkStatus());
  ExpectAllSucceed();
  ExpectWeightsOfOneProcess();
}

TEST_F(Waiting, TheStepTimeoutEndsTheWaitAndNamesTheSlowTrainer) {
  Plan(2, 2);
  for (int j : {0, 1}) StartPserver(j, {{"--step-timeout", "2s"}});
  StartTrainer(0, {{"--step-timeout", "2s"}});
  const std::unique_ptr<Client> slow = ConnectAs(1);
  ExpectAllFail(ContainsRegex("step 1 timed out: .* for trainer 1"));
  EXPECT_THAT(std::string(slow->Close().message()), HasSubstr("trainer 1"));
  EXPECT_FALSE(std::filesystem::exists(weights_));
}

TEST_F(Waiting, TheStepTimeoutIsNotForATrainerThatHasYetToStart) {
  Plan(1, 2);
  const FlagValues flags = {{"--step-timeout", "2s"}, {"--failure-timeout", "2s"}};
  StartPserver(0);
  const Process& first = StartTrainer(0, flags);
  ASSERT_TRUE(Logs(first, "step 1: waiting 3")) << first.ErrSoFar();
  StartTrainer(1);
  ExpectAllSucceed();
  ExpectWeightsOfOneProcess();
}

TEST_F(Waiting, AnAsyncTrainerWaitsForNoOne) {
  Plan(2, 2, {{"--mode", "async"}});
  for (int j : {0, 1}) StartPserver(j);
  const Process& fast = StartTrainer(0, AllTheData());
  const std::unique_ptr<Client> slow = ConnectAs(1);
  EXPECT_TRUE(Logs(fast, "step: 11/11"));
  EXPECT_EQ(slow->Close(), absl::OkStatus());
  ExpectAllSucceed();
  ExpectWeightsOfOneProcess();
}

TEST_F(Waiting, StalenessKeepsAnAsyncTrainerNearTheSlowest) {
  Plan(2, 2, {{"--mode", "async"}});
  for (int j : {0, 1}) StartPserver(j, {{"--staleness", "3"}});
  const Process& fast = StartTrainer(0, AllTheData());
  const std::unique_ptr<Client> slow = ConnectAs(1);
  for (int lead = 3; lead < 5; ++lead) {
    ASSERT_TRUE(Logs(fast, absl::StrCat("step: ", lead, "/11")));
    StatusWith("trainer 1");
    EXPECT_THAT(fast.ErrSoFar(), Not(HasSubstr(absl::StrCat("step: ", lead + 1, "/11"))));
    ASSERT_EQ(slow->BeginStep(0), absl::OkStatus());
    ASSERT_EQ(slow->Pull(), absl::OkStatus());
    ASSERT_EQ(slow->Wait(), absl::OkStatus());
  }
  EXPECT_EQ(slow->Close(), absl::OkStatus());
  ExpectAllSucceed();
  ExpectWeightsOfOneProcess();
}

TEST_F(Waiting, AsyncPserversTakeAStepForEveryPushOfEveryTrainer) {
  Plan(2, 2, {{"--mode", "async"}});
  for (int j : {0, 1}) StartPserver(j, {{"--staleness", "2"}});
  const std::string whole_batches = Feed("whole", std::span(samples_).first(10 * kBatchSize));
  StartTrainer(0, {{"--data", whole_batches}, {"--steps", "5"}});
  StartTrainer(1, {{"--data", whole_batches}, {"--steps", "50"}});
  const std::map<std::string, Outcome> outcomes = ExpectAllSucceed();
  for (const std::string name : {"pserver 0", "pserver 1"}) {
    EXPECT_THAT(outcomes.at(name).err, HasSubstr(name + ": step: 55, "));
  }
  Line trained = ReadLine(weights_);
  Line initial = InitialLine();
  EXPECT_LT(Descend(trained, samples_), Descend(initial, samples_) / 2);
}

TEST_F(Waiting, StatusFindsARunByItsFolderAndSaysWhenItIsOver) {
  const std::unique_ptr<Process> train = StartEndlessTraining();
  const std::vector<std::string> bound = ReadBlockMap(run_)->pservers;
  EXPECT_THAT(StatusWith("step"),
              ContainsRegex(absl::StrCat(bound[0], ": step .*\n", bound[1], ": step ")));
  train->Signal(SIGTERM);
  train->Wait();
  // Another test may be given those ports now, so take two that stay ours.
  Plan(2, 2);
  const Outcome over = RunBlockmap({"status", run_, "--timeout", "500ms"});
  EXPECT_EQ(over.status, 1);
  EXPECT_THAT(over.out, HasSubstr(endpoints()[1]));
  EXPECT_EQ(over.err,
            "blockmap: 2 of 2 pservers did not answer; the job may be over, or not started\n");
}

TEST_F(Waiting, APserverThatHasNotMetPserverZeroStopsWhenToldTo) {
  Plan(2, 1);
  Process& pserver = StartPserver(1, {{"--checkpoints", scratch_ / "saved"}});
  ASSERT_TRUE(Logs(pserver, "listening on"));
  pserver.Signal(SIGTERM);
  EXPECT_THAT(WaitFor("pserver 1").err, HasSubstr("told to stop before it had taken a step"));
}

TEST_F(Waiting, StatusGivesUpOnWhatNeverAnswers) {
  const Listener silent;
  EXPECT_EQ(RunBlockmap({"status", silent.endpoint(), "--timeout", "200ms"}).status, 1);
  EXPECT_TRUE(silent.WasCalled());
  EXPECT_EQ(RunBlockmap({"status", scratch_ / "absent"}).status, 2);
}

}  // namespace
}  // namespace blockmap::test
