// Seeded schedules of deaths, partitions, pauses and resizes. In the environment, BLOCKMAP_SEEDS
// says how many each test runs, and BLOCKMAP_FIRST_SEED where it begins.
#include <gmock/gmock.h>

#include <cstdlib>
#include <iostream>

#include "absl/strings/match.h"
#include "runtime/kernels/exact_sum.h"
#include "tests/support/locations.h"
#include "tests/support/marked_scripts.h"
#include "tests/support/storm.h"

namespace blockmap::test {
namespace {

using std::chrono::milliseconds;
using ::testing::Each;
using Blow = Storm::Blow;

struct Features {
  bool previews = false;
  bool meetings = false;  // AllReduces, and perhaps a write.
};

void AddMeetings(std::vector<Script>& scripts, Dice& dice) {
  const bool writes = dice.OneIn(3);
  for (Script& script : scripts) {
    ScriptedStep& step = script.steps[dice.Below(std::ssize(script.steps))];
    step.all_reduces = 2;
    if (writes) step.writes = {{"w", 3}};
  }
}

// No two gradients are the same, so one that is lost or applied twice changes the bits.
std::vector<Script> StormyScripts(Dice& dice, int trainers, Features features) {
  std::vector<Script> scripts(trainers);
  const bool sums_samples = dice.OneIn(4);
  const bool broadcasts = dice.OneIn(4);
  const int64_t steps = 4 + dice.Below(5);
  for (int rank = 0; rank < trainers; ++rank) {
    scripts[rank].awaits_others = rank == 0 || dice.OneIn(2);
    scripts[rank].steps.resize(steps - (rank > 0 && dice.OneIn(4) ? dice.Below(3) : 0));
    for (int index = 0; ScriptedStep & step : scripts[rank].steps) {
      const std::vector<double> gradient = {(1 + rank + 5 * index++) / 7.0};
      step = {.gradients = {{"w", {gradient}}, {"b", {gradient}}, {"t", {gradient}}},
              .samples = dice.Below(6),
              .rate = 1.0 / index,
              .pause = milliseconds(dice.OneIn(2) ? dice.Below(400) : 0),
              .previews = features.previews ? static_cast<int>(dice.Below(2)) : 0,
              .sums_samples = sums_samples,
              .broadcasts = broadcasts && rank == 0 && index > 1};
      for (int64_t id = 0; id < 12; ++id) {
        if (dice.OneIn(3)) step.gradients["t"].ids.push_back(id);
      }
    }
  }
  if (features.meetings) AddMeetings(scripts, dice);
  return scripts;
}

// An update of its table takes several slices, between which its rows can be copied.
ModelSpec ModelWithWideRows() {
  ModelSpec model = MarkedModel();
  model.parameters.back().shape.back() = kernels::kPieceElements;
  return model;
}

class Storms : public ::testing::Test {
 protected:
  static std::pair<int, int> Seeds(int count) {
    const char* const more = std::getenv("BLOCKMAP_SEEDS");
    const char* const from = std::getenv("BLOCKMAP_FIRST_SEED");
    const int first = from == nullptr ? 0 : std::stoi(from);
    return {first, first + (more == nullptr ? count : std::stoi(more)) - 1};
  }

  ResizablePlans& PlansFor(int seed) {
    return seed % 3 == 0 ? clipped_ : seed % 6 == 1 ? wide_ : plain_;
  }

  SimulationOptions Options(int seed, Dice& dice, bool replaces_trainers) {
    SimulationOptions options = {
        .seed = seed,
        .on_gpu = dice.OneIn(8),
        .replaces_trainers = replaces_trainers,
        .find_plan = [&plans = PlansFor(seed)](const BlockMap& map) -> const Plan& {
          return plans.Of(map);
        }};
    std::filesystem::remove_all(scratch_ / "saves");
    if (dice.OneIn(3)) {
      options.checkpoints = {.folder = scratch_ / "saves", .every = 1 + dice.Below(3)};
      options.disk_time = milliseconds(dice.OneIn(2) ? 0 : 50);
    }
    return options;
  }

  // All that any process has seen, also one that was lost or fenced off later.
  static void ExpectSameSights(ScriptedJob& job, ScriptedJob& unbroken, Storm& storm) {
    std::map<int64_t, Weights> after;
    const int trainers = job.simulation().map().trainers;
    for (int rank = 0; rank < trainers; ++rank) {
      const auto& seen = unbroken.transcript(rank).seen_after;
      after.insert(seen.begin(), seen.end());
    }
    for (int rank = 0; rank < trainers; ++rank) {
      const Transcript& own = job.transcript(rank);
      const Transcript& expected = unbroken.transcript(rank);
      for (const auto& [step, weights] : own.seen_after) {
        for (const auto& [name, values] : weights) {
          ASSERT_EQ(values, after[step][name])
              << name << " of trainer " << rank << " after step " << step << "\n"
              << storm.Story();
        }
      }
      for (const auto& [step, previews] : own.previews) {
        ASSERT_THAT(previews, Each(expected.previews.at(step).front())) << storm.Story();
      }
      for (const auto& sum : own.sums) ASSERT_EQ(sum, expected.sums.front()) << storm.Story();
      if (!HasEnded(job)) continue;
      ASSERT_EQ(own.summed_samples, expected.summed_samples) << storm.Story();
      ASSERT_EQ(own.broadcasts, expected.broadcasts) << rank << "\n" << storm.Story();
      ASSERT_TRUE(own.last == expected.last) << storm.Story();
    }
  }

  // No trainer leaves a job that can get over a loss before all have done their work.
  static bool HasEnded(ScriptedJob& job) {
    return std::ranges::any_of(job.simulation().processes(), [](const Simulation::Process& each) {
      const std::optional<absl::Status>& outcome = each.node->outcome();
      return each.id == ProcessId::Trainer(0) && outcome && outcome->ok();
    });
  }

  // Whatever has gone wrong, no process may have found another breaking the protocol.
  static void ExpectNoQuarrel(Storm& storm) {
    const std::string story = storm.Story();
    ASSERT_FALSE(absl::StrContains(story, "INTERNAL") || absl::StrContains(story, "out of turn"))
        << story;
  }

  static void RunAWhile(Storm& storm, Dice& dice, int bits) {
    for (int64_t left = dice.Size(bits); left > 0 && storm.Step(); --left) {
    }
  }

  ScratchFolder scratch_;
  ResizablePlans wide_{ModelWithWideRows()};
  ResizablePlans plain_{MarkedModel("adam")};
  ResizablePlans clipped_{MarkedModel("lamb", Clip::kByGlobalNorm)};
};

TEST_F(Storms, OneBlowAtATimeNeverEndsAJobWithReplicasAndChangesNoBit) {
  const auto [first, last] = Seeds(100);
  int changed = 0;
  for (int seed = first; seed <= last && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    ResizablePlans& plans = PlansFor(seed);
    const int trainers = 1 + static_cast<int>(dice.Below(4));
    const bool replaces = !dice.OneIn(3);
    const std::vector<Script> scripts =
        StormyScripts(dice, trainers, {dice.OneIn(3), !replaces && dice.OneIn(2)});
    ScriptedJob unbroken(plans.For(1, trainers, 1), scripts);
    unbroken.Run();
    const Plan& plan = plans.For(2 + dice.Below(3), trainers, 2);
    ScriptedJob job(plan, scripts, Options(seed, dice, replaces));
    Storm storm(job, plans, dice, replaces);
    for (int blows = 0; blows < 4 && storm.AwaitCalm(); ++blows) {
      RunAWhile(storm, dice, 9);
      if (!job.transcript(0).last.empty()) break;
      const auto blow = static_cast<Blow>(dice.Below(static_cast<int>(Blow::kResize) + 1));
      storm.Strike(blow == Blow::kKillTrainer && !replaces ? Blow::kKillPserver : blow);
    }
    while (storm.Step()) {
    }
    ExpectNoQuarrel(storm);
    ASSERT_TRUE(HasEnded(job)) << storm.Story();
    ExpectSameSights(job, unbroken, storm);
    changed += storm.epochs() > 1 ? 1 : 0;
  }
  EXPECT_GT(changed, (last - first) / 2 - 1);
}

TEST_F(Storms, NoProcessTakesAStopForALoss) {
  const auto [first, last] = Seeds(40);
  for (int seed = first; seed <= last && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    SimulationOptions options = Options(seed, dice, true);
    options.checkpoints = {.folder = scratch_ / "saves"};
    const std::vector<ScriptedStep> steps(1000,
                                          {.gradients = {{"w", {{1}}}}, .pause = milliseconds(20)});
    ScriptedJob job(plain_.For(3, 2, 2), {{steps}, {steps}}, options);
    Storm storm(job, plain_, dice, true);
    ASSERT_TRUE(storm.AwaitCalm());
    job.simulation().Request(0, SaveRequest::kSaveAndStop);
    job.Run(std::chrono::seconds(5));
    for (const Simulation::Process& process : job.simulation().processes()) {
      EXPECT_THAT(std::string(process.node->outcome()->message()),
                  ::testing::HasSubstr("was told to stop"))
          << storm.Story();
    }
  }
}

TEST_F(Storms, AJobWithoutReplicasIsResizedAndChangesNoBit) {
  const auto [first, last] = Seeds(60);
  int resized = 0;
  for (int seed = first; seed <= last && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    ResizablePlans& plans = PlansFor(seed);
    const int trainers = 1 + static_cast<int>(dice.Below(4));
    const std::vector<Script> scripts =
        StormyScripts(dice, trainers, {dice.OneIn(3), dice.OneIn(3)});
    ScriptedJob unbroken(plans.For(1, trainers, 1), scripts);
    unbroken.Run();
    ScriptedJob job(plans.For(1 + dice.Below(4), trainers, 1), scripts, Options(seed, dice, false));
    Storm storm(job, plans, dice, false);
    for (int blows = 0; blows < 3 && storm.AwaitCalm(); ++blows) {
      RunAWhile(storm, dice, 8);
      storm.Strike(Blow::kResize);
    }
    while (storm.Step()) {
    }
    ASSERT_EQ(job.Failures(), "") << storm.Story();
    ExpectSameSights(job, unbroken, storm);
    resized += storm.has_resized() ? 1 : 0;
  }
  EXPECT_GT(resized, (last - first) / 3 - 1);
}

TEST_F(Storms, BlowsWithinEachOtherLeaveOneLayoutInForceAndAtWorstLeadToTheLastCheckpoint) {
  const auto [first, last] = Seeds(150);
  int survived = 0;
  for (int seed = first; seed <= last && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    ResizablePlans& plans = PlansFor(seed);
    const int trainers = 1 + static_cast<int>(dice.Below(4));
    const Features features = {dice.OneIn(3), dice.OneIn(4)};
    const std::vector<Script> scripts = StormyScripts(dice, trainers, features);
    ScriptedJob unbroken(plans.For(1, trainers, 1), scripts);
    unbroken.Run();
    const int64_t replicas = dice.OneIn(5) ? 1 : 2 + dice.Below(2);
    const Plan& plan = plans.For(replicas + dice.Below(5 - replicas), trainers, replicas);
    SimulationOptions options = Options(seed, dice, !dice.OneIn(4));
    {
      ScriptedJob job(plan, scripts, options);
      Storm storm(job, plans, dice, options.replaces_trainers);
      if (!dice.OneIn(10)) storm.AwaitCalm();
      for (int64_t blows = 2 + dice.Below(4); blows > 0; --blows) {
        RunAWhile(storm, dice, 9);
        storm.Strike(static_cast<Blow>(dice.Below(static_cast<int>(Blow::kOther) + 1)));
      }
      while (storm.Step()) {
      }
      ExpectNoQuarrel(storm);
      ExpectSameSights(job, unbroken, storm);
      survived += HasEnded(job) && storm.epochs() > 1 ? 1 : 0;
    }
    // A script with meetings does not know whether a checkpoint is from before or after one.
    if (options.checkpoints.folder.empty() || features.meetings || HasFailure()) continue;
    options.checkpoints.resume = true;
    EXPECT_TRUE(RunScripts(plan, scripts, options).last == unbroken.transcript(0).last);
  }
  std::cout << survived << " of " << last - first + 1 << " jobs went on in a later epoch\n";
  EXPECT_GT(survived, (last - first) / 4 - 1);
}

}  // namespace
}  // namespace blockmap::test
