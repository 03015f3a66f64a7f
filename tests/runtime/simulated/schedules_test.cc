// Thousands of seeded schedules of delay, reordering, early finish and death.
#include <gmock/gmock.h>

#include <cmath>

#include "tests/support/marked_scripts.h"

namespace blockmap::test {
namespace {

using ::testing::AnyOf;
using ::testing::HasSubstr;
using Health = Simulation::Process::Health;

TEST(Schedules, SyncTrainersSeeEveryGradientOfTheStepsSoFarExactlyOnce) {
  MarkedPlans plans(MarkedModel(), Mode::kSync);
  for (int seed = 0; seed < 700 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = plans.Any(dice);
    const std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    ScriptedJob job(plan, scripts, {seed});
    job.Run();
    ExpectSyncSights(job, scripts);
    ExpectAllApplied(job, scripts);
  }
}

// The pushes that a trainer must see after `step` steps: its own, and those no staler than allowed.
int64_t MarksDue(const std::vector<Script>& scripts, int rank, int64_t step,
                 std::optional<int64_t> staleness) {
  int64_t marks = 0;
  for (int other = 0; other < std::ssize(scripts); ++other) {
    const int64_t due = other == rank ? step : step - staleness.value_or(step);
    for (int64_t index = 0; index < std::min(due, std::ssize(scripts[other].steps)); ++index) {
      if (scripts[other].steps[index].samples > 0) marks |= std::llround(Mark(other, index));
    }
  }
  return marks;
}

TEST(Schedules, AsyncPushesAreAppliedOnceAndSeenWithinTheStaleness) {
  MarkedPlans plans(MarkedModel(), Mode::kAsync);
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = plans.Any(dice);
    const std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    const std::optional<int64_t> staleness =
        dice.OneIn(2) ? std::optional(dice.Below(3)) : std::nullopt;
    ScriptedJob job(plan, scripts, {seed, staleness});
    job.Run();
    ExpectAllApplied(job, scripts);
    for (int rank = 0; rank < plan.map.trainers; ++rank) {
      for (int64_t step = 0; const Weights& seen : job.transcript(rank).seen) {
        const int64_t due = MarksDue(scripts, rank, step++, staleness);
        for (const double value : seen.at("w")) ASSERT_EQ(std::llround(value) & due, due);
      }
    }
  }
}

TEST(Schedules, TotalsOverPserversGiveTheBitsOfOnePserver) {
  MarkedPlans plans(MarkedModel("lamb", Clip::kByGlobalNorm), Mode::kSync);
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = plans.Any(dice);
    const std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    const Transcript alone = RunScripts(plans.For(1, plan.map.trainers), scripts, {seed});
    const Transcript spread = RunScripts(plan, scripts, {seed});
    EXPECT_EQ(spread.seen, alone.seen);
    EXPECT_EQ(spread.last, alone.last);
  }
}

// Kills or stops a process at any moment, and returns it unless the job was over first.
const Simulation::Process* StrikeOne(ScriptedJob& job, Dice& dice) {
  for (int64_t left = dice.Size(10) - 1; left > 0 && job.Step(); --left) {
  }
  std::deque<Simulation::Process>& processes = job.simulation().processes();
  Simulation::Process& victim = processes[dice.Below(std::ssize(processes))];
  if (victim.health == Health::kGone) return nullptr;
  if (dice.OneIn(2)) {
    job.simulation().Kill(victim);
  } else {
    victim.health = Health::kStopped;
  }
  return &victim;
}

TEST(Schedules, ALostProcessIsNamedByAllWhoFailAndNothingWaitsForever) {
  MarkedPlans plain(MarkedModel(), Mode::kSync);
  MarkedPlans clipped(MarkedModel("lamb", Clip::kByGlobalNorm), Mode::kSync);
  MarkedPlans async(MarkedModel(), Mode::kAsync);
  int failed_jobs = 0;
  for (int seed = 0; seed < 1200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = std::array{&plain, &clipped, &async}[seed % 3]->Any(dice);
    const std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    ScriptedJob job(plan, scripts, {seed});
    const bool is_running = !dice.OneIn(3);
    for (int rank = 0; is_running && rank < plan.map.trainers; ++rank) {
      while (job.transcript(rank).seen.empty()) ASSERT_TRUE(job.Step());
    }
    const Simulation::Process* victim = StrikeOne(job, dice);
    job.Run();
    if (seed % 3 == 0) ExpectSyncSights(job, scripts);
    failed_jobs += job.Failures().empty() ? 0 : 1;
    for (const Simulation::Process& process : job.simulation().processes()) {
      if (&process == victim || process.node->outcome()->ok()) continue;
      ASSERT_NE(victim, nullptr) << job.Failures();
      // Async trainers leave quietly, and pserver 0 sees no fault if they had all finished.
      if (seed % 3 == 2 && victim->id != ProcessId::Pserver(0) &&
          job.simulation().pserver(0).node().outcome()->ok()) {
        continue;
      }
      // One that the job has not reached yet knows only who has not come.
      EXPECT_THAT(
          std::string(process.node->outcome()->message()),
          AnyOf(HasSubstr(victim->name), HasSubstr(is_running ? victim->name : "within 8 s")))
          << job.Failures();
    }
  }
  EXPECT_GT(failed_jobs, 600);
}

TEST(Schedules, ARunningJobEndsWithinTheFailureTimeoutOfALoss) {
  MarkedPlans plans(MarkedModel("lamb", Clip::kByGlobalNorm), Mode::kSync);
  const std::vector<ScriptedStep> steps(1000, {.gradients = {{"w", {{1}}}}});
  for (int seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const SimulationOptions options = {seed};
    ScriptedJob job(plans.For(3, 2), {{steps}, {steps}}, options);
    while (job.transcript(0).seen.size() < 2) ASSERT_TRUE(job.Step());
    StrikeOne(job, dice);
    job.Run(options.job.failure_timeout + job.simulation().pserver(0).node().tick_period());
    EXPECT_EQ(std::ranges::count(job.Failures(), '\n'), 4) << job.Failures();
  }
}

}  // namespace
}  // namespace blockmap::test
