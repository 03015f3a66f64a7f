// Thousands of seeded schedules of delay, reordering, early finish and death.
#include <gmock/gmock.h>

#include <cmath>

#include "tests/support/plans.h"
#include "tests/support/scripted_job.h"

namespace blockmap::test {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using ::testing::AnyOf;
using ::testing::HasSubstr;
using Health = Simulation::Process::Health;

constexpr int kMostTrainers = 4;
constexpr int kMostSteps = 4;
constexpr int kTableRows = 12;
constexpr int kTableWidth = 2;

// The values of `w` are large enough to be lent to a link rather than copied.
ModelSpec Model(const std::string& optimizer = "sgd", Clip clip = Clip::kNone) {
  return {{{.name = "w", .shape = {9, 64}, .optimizer = optimizer, .initial_value = 1},
           {.name = "b", .shape = {3}, .initial_value = 1},
           {.name = "t", .shape = {kTableRows, kTableWidth}, .is_table = true, .initial_value = 1}},
          clip};
}

class Plans {
 public:
  Plans(const ModelSpec& spec, Mode mode) : programs_(ModelPrograms(spec)), mode_(mode) {}

  const Plan& For(int64_t pservers, int64_t trainers) {
    auto [found, is_new] = plans_.try_emplace({pservers, trainers});
    if (is_new) {
      found->second = VerifiedPlan(programs_, {.pservers = absl::StrCat(pservers),
                                               .trainers = static_cast<int>(trainers),
                                               .mode = mode_,
                                               .min_block_elements = trainers % 2 == 0 ? 4 : 8192,
                                               .loss_reduction = LossReduction::kSum})
                          .value();
    }
    return found->second;
  }
  const Plan& Any(Dice& dice) {
    const int64_t pservers = 1 + dice.Below(4);
    return For(pservers, 1 + dice.Below(kMostTrainers));
  }

 private:
  const ProgramPair programs_;
  const Mode mode_;
  std::map<std::pair<int64_t, int64_t>, Plan> plans_;
};

// Each push has a bit of its own, so that a weight shows which it holds, and how often.
double Mark(int rank, size_t step) {
  return std::ldexp(2, static_cast<int>(rank * kMostSteps + step));
}

std::vector<Script> RandomScripts(Dice& dice, int trainers) {
  std::vector<Script> scripts(trainers);
  for (int rank = 0; rank < trainers; ++rank) {
    scripts[rank].awaits_others = rank == 0 || dice.OneIn(2);
    scripts[rank].steps.resize(dice.Below(kMostSteps + 1));
    for (size_t index = 0; ScriptedStep & step : scripts[rank].steps) {
      const std::vector<double> gradient = {-Mark(rank, index++)};
      step = {.gradients = {{"w", {gradient}}, {"b", {gradient}}, {"t", {gradient}}},
              .samples = dice.Below(6),
              .rate = 1,
              .pause = dice.OneIn(30) ? seconds(3) : milliseconds(dice.OneIn(4) ? 50 : 0)};
      for (int64_t id = 0; id < kTableRows; ++id) {
        if (dice.OneIn(3)) step.gradients["t"].ids.push_back(id);
      }
    }
  }
  return scripts;
}

// The weights that hold the first `steps` steps of every trainer, once each.
Weights WeightsAfter(const std::vector<Script>& scripts, size_t steps) {
  double dense = 1;
  std::vector<double> table(size_t{kTableRows} * kTableWidth, 1);
  for (int rank = 0; rank < std::ssize(scripts); ++rank) {
    for (size_t index = 0; index < std::min(steps, scripts[rank].steps.size()); ++index) {
      const ScriptedStep& step = scripts[rank].steps[index];
      if (step.samples == 0) continue;
      dense += Mark(rank, index);
      for (const int64_t id : step.gradients.at("t").ids) {
        for (int column = 0; column < kTableWidth; ++column) {
          table[id * kTableWidth + column] += Mark(rank, index);
        }
      }
    }
  }
  return {{"w", std::vector(size_t{9} * 64, dense)}, {"b", std::vector(3, dense)}, {"t", table}};
}

void ExpectSyncSights(ScriptedJob& job, const std::vector<Script>& scripts) {
  for (int rank = 0; rank < std::ssize(scripts); ++rank) {
    const std::vector<Weights>& seen = job.transcript(rank).seen;
    for (size_t step = 0; step < seen.size(); ++step) {
      ASSERT_EQ(seen[step], WeightsAfter(scripts, step)) << "trainer " << rank << ", step " << step;
    }
  }
}

void ExpectAllApplied(ScriptedJob& job, const std::vector<Script>& scripts) {
  ASSERT_EQ(job.Failures(), "");
  for (int rank = 0; rank < std::ssize(scripts); ++rank) {
    ASSERT_EQ(job.transcript(rank).seen.size(), scripts[rank].steps.size() + 1);
    if (!scripts[rank].awaits_others) continue;
    for (const auto& [name, values] : WeightsAfter(scripts, kMostSteps)) {
      ASSERT_EQ(job.transcript(rank).last.at(name), values) << name;
    }
  }
}

TEST(Schedules, SyncTrainersSeeEveryGradientOfTheStepsSoFarExactlyOnce) {
  Plans plans(Model(), Mode::kSync);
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
  Plans plans(Model(), Mode::kAsync);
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
  Plans plans(Model("lamb", Clip::kByGlobalNorm), Mode::kSync);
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
const Simulation::Process* Strike(ScriptedJob& job, Dice& dice) {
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
  Plans plain(Model(), Mode::kSync);
  Plans clipped(Model("lamb", Clip::kByGlobalNorm), Mode::kSync);
  Plans async(Model(), Mode::kAsync);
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
    const Simulation::Process* victim = Strike(job, dice);
    job.Run();
    if (seed % 3 == 0) ExpectSyncSights(job, scripts);
    failed_jobs += job.Failures().empty() ? 0 : 1;
    for (const Simulation::Process& process : job.simulation().processes()) {
      if (&process == victim || process.machine->outcome()->ok()) continue;
      ASSERT_NE(victim, nullptr) << job.Failures();
      // One that the job has not reached yet knows only who has not come.
      EXPECT_THAT(
          std::string(process.machine->outcome()->message()),
          AnyOf(HasSubstr(victim->name), HasSubstr(is_running ? victim->name : "within 8 s")))
          << job.Failures();
    }
  }
  EXPECT_GT(failed_jobs, 600);
}

TEST(Schedules, ARunningJobEndsWithinTheFailureTimeoutOfALoss) {
  Plans plans(Model("lamb", Clip::kByGlobalNorm), Mode::kSync);
  const std::vector<ScriptedStep> steps(1000, {.gradients = {{"w", {{1}}}}});
  for (int seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const SimulationOptions options = {seed};
    ScriptedJob job(plans.For(3, 2), {{steps}, {steps}}, options);
    while (job.transcript(0).seen.size() < 2) ASSERT_TRUE(job.Step());
    Strike(job, dice);
    job.Run(options.job.failure_timeout + job.simulation().pserver(0).tick_period());
    EXPECT_EQ(std::ranges::count(job.Failures(), '\n'), 4) << job.Failures();
  }
}

}  // namespace
}  // namespace blockmap::test
