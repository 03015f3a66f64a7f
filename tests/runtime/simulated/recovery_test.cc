// Seeded schedules in which links drop, and async trainers are lost and come back.
#include <gmock/gmock.h>

#include "absl/strings/match.h"
#include "tests/support/marked_scripts.h"

namespace blockmap::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;
using Health = Simulation::Process::Health;

void RunUntilAllHaveJoined(ScriptedJob& job) {
  for (int rank = 0; rank < job.simulation().map().trainers; ++rank) {
    while (job.transcript(rank).seen.empty()) ASSERT_TRUE(job.Step());
  }
  job.simulation().Settle();
}

void RunAWhile(ScriptedJob& job, Dice& dice, int bits) {
  for (int64_t left = dice.Size(bits); left > 0 && job.Step(); --left) {
  }
}

int CountLogs(ScriptedJob& job, const std::string& text) {
  return static_cast<int>(std::ranges::count_if(
      job.simulation().processes(),
      [&](const Simulation::Process& process) { return absl::StrContains(process.log, text); }));
}

void DropLinks(ScriptedJob& job, Dice& dice) {
  if (dice.OneIn(2)) RunUntilAllHaveJoined(job);
  // A silent drop is found only by waiting, which two in a row would take too long for.
  for (int drop = 0; drop < 5; ++drop) {
    RunAWhile(job, dice, 7);
    job.simulation().DropALink(drop == 0 && dice.OneIn(2));
  }
  job.Run();
}

TEST(Recovery, DroppedLinksLoseNoGradientAndRepeatNone) {
  MarkedPlans sync(MarkedModel(), Mode::kSync);
  MarkedPlans async(MarkedModel(), Mode::kAsync);
  int mended = 0;
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = (seed % 2 == 0 ? sync : async).Any(dice);
    const std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    ScriptedJob job(plan, scripts, {seed});
    DropLinks(job, dice);
    if (seed % 2 == 0) ExpectSyncSights(job, scripts);
    ExpectAllApplied(job, scripts);
    mended += CountLogs(job, " is back");
  }
  EXPECT_GT(mended, 600);
}

// The pservers hang up on trainer 0 when they lose trainer 1.
TEST(Recovery, NobodyBlamesAHealthyPserverForALostTrainer) {
  MarkedPlans plans(MarkedModel(), Mode::kSync);
  for (int seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const Script script = {{{}, {.pause = std::chrono::milliseconds(100)}}};
    ScriptedJob job(plans.For(2, 2), {script, script}, {.seed = seed, .replaces_trainers = true});
    while (job.transcript(1).seen.size() < 2) ASSERT_TRUE(job.Step());
    job.simulation().Kill(job.simulation().trainer_process(1));
    job.Run();
    const std::string said = job.simulation().trainer_process(0).log + job.Failures();
    EXPECT_THAT(said, HasSubstr("waiting for the next epoch"));
    EXPECT_THAT(said, HasSubstr("did not come together again"));
    EXPECT_THAT(said, Not(ContainsRegex("pserver [01] at [^ ]* (is gone|does not take)")));
  }
}

TEST(Recovery, DroppedLinksBetweenPserversChangeNoBit) {
  MarkedPlans plans(MarkedModel("lamb", Clip::kByGlobalNorm), Mode::kSync);
  for (int seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const std::vector<Script> scripts = RandomScripts(dice, 2);
    ScriptedJob job(plans.For(3, 2), scripts, {seed});
    DropLinks(job, dice);
    ASSERT_EQ(job.Failures(), "");
    EXPECT_EQ(job.transcript(0).last, RunScripts(plans.For(1, 2), scripts).last);
  }
}

// Trainer 1 is far from its end, which it must not reach before it is struck.
std::vector<Script> ScriptsWithASlowEnd(Dice& dice) {
  std::vector<Script> scripts;
  while (scripts.empty() || scripts[1].steps.size() < kMaxSteps) scripts = RandomScripts(dice, 3);
  scripts[1].steps.back().pause = std::chrono::seconds(2);
  return scripts;
}

TEST(Recovery, APathThatCarriesOnlyHandshakesEndsTheJob) {
  MarkedPlans plans(MarkedModel(), Mode::kSync);
  int ended = 0;
  for (int seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    ScriptedJob job(plans.For(1, 3), ScriptsWithASlowEnd(dice), {seed});
    RunUntilAllHaveJoined(job);
    job.simulation().trainer_process(1).is_choked = true;
    job.Run();  // One that has only shared memory succeeds.
    ended += absl::StrContains(job.Failures(), "trainer 1 has been silent") ? 1 : 0;
  }
  EXPECT_GT(ended, 3);
}

bool Strike(ScriptedJob& job, Dice& dice) {
  for (int64_t left = dice.Size(9); left > 0; --left) {
    if (job.transcript(1).seen.size() == kMaxSteps || !job.Step()) break;
  }
  return job.simulation().trainer_process(1).health == Health::kRunning;
}

void WaitFor(ScriptedJob& job, connection::Duration time) {
  for (time += job.simulation().now(); job.simulation().now() < time && job.Step();) {
  }
}

TEST(Recovery, AnAsyncTrainerThatComesBackHasEachPushAppliedOnceOnEveryPserver) {
  MarkedPlans plans(MarkedModel(), Mode::kAsync);
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const std::vector<Script> scripts = ScriptsWithASlowEnd(dice);
    ScriptedJob job(plans.For(3, 3), scripts,
                    {seed, dice.OneIn(2) ? std::optional(dice.Below(2)) : std::nullopt});
    if (!Strike(job, dice)) continue;
    job.simulation().Kill(job.simulation().trainer_process(1));
    WaitFor(job, std::chrono::milliseconds(dice.OneIn(2) ? 100 : 1500));
    job.Restart(1);
    job.Run();
    ASSERT_EQ(job.Failures(), "");
    ExpectLastWeights(job, scripts);
  }
}

TEST(Recovery, AStaleProcessThatWakesAfterItsRankWasReusedIsFencedOff) {
  MarkedPlans plans(MarkedModel(), Mode::kAsync);
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const std::vector<Script> scripts = ScriptsWithASlowEnd(dice);
    ScriptedJob job(plans.For(2, 3), scripts, {seed});
    RunUntilAllHaveJoined(job);
    ASSERT_TRUE(Strike(job, dice));
    Simulation::Process& stale = job.simulation().trainer_process(1);
    stale.health = Health::kStopped;
    WaitFor(job, std::chrono::milliseconds(dice.OneIn(2) ? 550 : 1500));
    job.Restart(1);
    WaitFor(job, std::chrono::milliseconds(100));
    stale.health = Health::kRunning;
    job.Run();
    ASSERT_FALSE(stale.node->outcome()->ok());
    ASSERT_EQ(std::ranges::count(job.Failures(), '\n'), 1) << job.Failures();
    ExpectLastWeights(job, scripts);
  }
}

TEST(Recovery, AnAsyncTrainerThatIsLostWhileItAwaitsTheOthersComesBackForTheResult) {
  MarkedPlans plans(MarkedModel(), Mode::kAsync);
  for (int seed = 0; seed < 20 && !HasFailure(); ++seed) {
    Dice dice(seed);
    std::vector<Script> scripts = ScriptsWithASlowEnd(dice);
    scripts[0].steps.clear();
    ScriptedJob job(plans.For(4, 3), scripts, {seed});
    WaitFor(job, std::chrono::milliseconds(300));
    job.simulation().Kill(job.simulation().trainer_process(0));
    WaitFor(job, std::chrono::seconds(1));
    job.Restart(0);
    job.Run();
    ASSERT_EQ(job.Failures(), "");
    ExpectLastWeights(job, scripts);
  }
}

TEST(Recovery, AnAsyncJobThatLosesAPserverOnceATrainerHasValuesEndsInTime) {
  MarkedPlans plans(MarkedModel(), Mode::kAsync);
  const std::vector<ScriptedStep> steps(100, {.gradients = {{"w", {{1}}}}});
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    ScriptedJob job(plans.For(3, 1), {{steps}}, {seed});
    while (job.transcript(0).seen.empty()) ASSERT_TRUE(job.Step());
    job.simulation().Kill(job.simulation().processes()[2]);
    job.Run(std::chrono::milliseconds(1100));
  }
}

TEST(Recovery, AsyncTrainersGoOnWithoutOneThatNeverComesAndThenTheJobFails) {
  MarkedPlans plans(MarkedModel(), Mode::kAsync);
  Dice dice(1);
  std::vector<Script> scripts = ScriptsWithASlowEnd(dice);
  scripts[2] = {.awaits_others = false};
  ScriptedJob job(plans.For(2, 3), scripts, {.staleness = 1});
  job.simulation().trainer_process(2).health = Health::kStopped;
  job.Run();
  EXPECT_THAT(job.Failures(), HasSubstr("no sign of trainer 2 for 8 s, so the job lacks"));
  ExpectLastWeights(job, scripts);
}

}  // namespace
}  // namespace blockmap::test
