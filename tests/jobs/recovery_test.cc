// Checkpoints and recovery of processes that were started by hand.
#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "plan/folder.h"
#include "runtime/checkpoint/folder.h"
#include "tests/support/job_metrics.h"
#include "tests/support/line_job.h"
#include "tests/support/models.h"
#include "tests/support/plans.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

class RecoveryByHand : public LineJob {
 protected:
  static void Step(Client& client) {
    ASSERT_EQ(client.BeginStep(1), absl::OkStatus());
    for (int variable = 0; variable < std::ssize(client.map().variables); ++variable) {
      const std::span<std::byte> gradient = client.Gradient(variable);
      std::fill_n(reinterpret_cast<float*>(gradient.data()), gradient.size() / 4, 1.0F);
      ASSERT_EQ(client.Push(variable), absl::OkStatus());
    }
    ASSERT_EQ(client.Pull(), absl::OkStatus());
    ASSERT_EQ(client.Wait(), absl::OkStatus());
  }

  const std::string folder_ = scratch_ / "checkpoints";
};

TEST_F(RecoveryByHand, TheTrainerCountMayChange) {
  ASSERT_EQ(Train({{"--steps", "4"}}).status, 0);
  ASSERT_EQ(Train({{"--steps", "7"}, {"--resume", kOn}, {"--trainers", "3"}}).status, 0);
  ASSERT_EQ(Train({{"--resume", kOn}, {"--trainers", "1"}}).status, 0);
  ExpectWeightsOfOneProcess();
}

TEST_F(RecoveryByHand, APserverThatIsStartedAgainAloneNeverServesBesideTheOthers) {
  Plan(2, 1);
  const FlagValues flags = {{"--checkpoints", folder_},
                            {"--checkpoint-every", "5"},
                            {"--resume", kOn},
                            {"--transport", "tcp"},
                            {"--failure-timeout", "50s"}};
  for (int j : {0, 1}) StartPserver(j, flags);
  std::unique_ptr<Client> client = ConnectAs(0, {.failure_timeout = std::chrono::seconds(50)});
  for (int step = 1; step <= 7; ++step) {
    Step(*client);
    if (step == 5) {
      ASSERT_EQ(client->GiveState({"five"}), absl::OkStatus());
    }
  }
  ASSERT_TRUE(Logs(*processes_.at("pserver 0"), "saved the checkpoint"));
  const auto start = std::chrono::steady_clock::now();
  processes_.erase("pserver 1");
  StartPserver(1, flags);
  EXPECT_THAT(LastLine(WaitFor("pserver 0").err), HasSubstr("pserver 1"));
  EXPECT_FALSE(client->BeginStep(1).ok());
  EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::seconds(20));

  processes_.clear();
  for (int j : {0, 1}) StartPserver(j, flags);
  client = ConnectAs(0);
  EXPECT_EQ(client->steps(), 5);
  EXPECT_EQ(client->restored_state().notes, "five");
  const auto* weights =
      reinterpret_cast<const float*>(client->Parameter(*client->Find("out_w")).data());
  for (int i = 0; i < kLineFeatures; ++i) EXPECT_NEAR(weights[i], InitialLine()[i] - 0.5, 1e-5);
  EXPECT_EQ(client->Close(), absl::OkStatus());
  ExpectAllSucceed();
}

TEST_F(RecoveryByHand, APserverWithoutTheFolderIsTold) {
  Plan(2, 1, {{"--mode", "async"}});
  StartPserver(0, {{"--checkpoints", folder_}});
  StartPserver(1);
  EXPECT_THAT(WaitFor("pserver 1").err, HasSubstr("has --checkpoints; give it to every pserver"));
  const Process& waiting = StartTrainer(0);
  ASSERT_TRUE(Logs(waiting, "block map: "));
  waiting.Signal(SIGUSR1);  // A scheduler's warning, before there is anything to save.
  StartPserver(1, {{"--checkpoints", folder_}});
  ExpectAllSucceed();
}

TEST_F(RecoveryByHand, SigtermToAnyOneProcessSavesAndStopsAll) {
  for (const std::string victim : {"trainer 1", "pserver 1"}) {
    Plan(2, 2);
    for (int j : {0, 1}) StartPserver(j, {{"--checkpoints", folder_}, {"--resume", kOn}});
    for (int i : {0, 1}) StartTrainer(i, {{"--steps", kEndless}});
    ASSERT_TRUE(Logs(*processes_.at("trainer 1"), "step: "));
    processes_.at(victim)->Signal(SIGTERM);
    ExpectAllFail(HasSubstr("was told to stop, and has saved step"));
  }
  EXPECT_EQ(checkpoint::List(folder_)->size(), 2);
}

TEST_F(RecoveryByHand, AnAsyncTrainerJoinsLateDiesAndComesBackWhileAnotherGoesOn) {
  Plan(2, 2, {{"--mode", "async"}});
  for (int j : {0, 1}) StartPserver(j);
  const std::unique_ptr<Client> steady = ConnectAs(0);
  Step(*steady);
  // Of 11 batches an epoch, this rank has a share of 10.
  const Process& first = StartTrainer(1, {{"--epochs", "300"}, {"--log-every", "5"}});
  ASSERT_TRUE(Logs(first, "step: "));
  processes_.erase("trainer 1");
  ASSERT_TRUE(Logs(*processes_.at("pserver 0"), "the job goes on without it"));
  Step(*steady);
  StartTrainer(1, {{"--epochs", "300"}});
  EXPECT_THAT(WaitFor("trainer 1").err, HasSubstr("going on after step "));
  ASSERT_EQ(steady->Close(), absl::OkStatus());
  for (const auto& [name, outcome] : ExpectAllSucceed()) {
    EXPECT_THAT(outcome.err, HasSubstr("after 3002 steps")) << name;
  }
}

// A pserver has 96 MiB of weights and state, and 32 MiB of gradients.
TEST_F(RecoveryByHand, ASaveStaysWithinTheMemoryCapByPausing) {
  for (const int64_t cap : {230, 400}) {
    Plan(1, 1);
    blockmap::Plan plan =
        VerifiedPlan(
            ModelPrograms(
                {{{.name = "w", .shape = {8192, 1024}, .optimizer = "adam", .initial_value = 1}}}),
            {.pservers = endpoints()[0]})
            .value();
    ASSERT_EQ(WritePlan(plan, run_), absl::OkStatus());
    fs::create_directories(run_ / "metrics");
    StartPserver(0, {{"--init", ""},
                     {"--checkpoints", absl::StrCat(folder_, cap)},
                     {"--checkpoint-every", "1"},
                     {"--keep", "1"},
                     {"--metrics", run_ / "metrics" / absl::StrCat(cap, ".jsonl")},
                     {"--pserver-memory", absl::StrCat(cap, "MiB")}});
    const std::unique_ptr<Client> client = ConnectAs(0);
    for (int step = 0; step < 2; ++step) Step(*client);
    ASSERT_EQ(client->Close(), absl::OkStatus());
    const std::string log = ExpectAllSucceed().at("pserver 0").err;
    EXPECT_EQ(absl::StrContains(log, "no room for a snapshot of 96"), cap == 230) << log;
    const nlohmann::json last = ReadEvents(run_, absl::StrCat(cap)).back();
    EXPECT_EQ(last.at("max_mem_allocated_mb"), cap == 230 ? 96 : 192);
#ifndef __SANITIZE_ADDRESS__
    EXPECT_LE(last.at("max_mem_reserved_mb"), cap);
    EXPECT_EQ(last.at("max_mem_reserved_mb") > 230, cap == 400)
        << "a snapshot would pass the lower cap";
#endif
  }
}

}  // namespace
}  // namespace blockmap::test
