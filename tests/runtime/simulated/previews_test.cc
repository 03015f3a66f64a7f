// Seeded schedules of what a loop needs to act on the combined gradient itself: previews, steps
// that assign values, and broadcasts.
#include <gmock/gmock.h>

#include "tests/support/locations.h"
#include "tests/support/marked_scripts.h"

namespace blockmap::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;
using ::testing::SizeIs;

// The sum of what the trainers push in their steps of that number.
Weights CombinedGradients(const BlockMap& map, const std::vector<Script>& scripts, size_t step) {
  Weights sums;
  for (const Script& script : scripts) {
    if (step >= script.steps.size() || script.steps[step].samples == 0) continue;
    for (const Variable& variable : map.variables) {
      const ScriptedGradient& gradient = script.steps[step].gradients.at(variable.name);
      if (gradient.is_skipped) continue;
      std::vector<double>& sum = sums[variable.name];
      sum.resize(variable.elements());
      for (int64_t element = 0; element < variable.elements(); ++element) {
        const int64_t row = element / variable.row_elements();
        sum[element] +=
            gradient.values[0] *
            static_cast<double>(variable.push_rows ? std::ranges::count(gradient.ids, row) : 1);
      }
    }
  }
  return sums;
}

class PreviewedSteps : public ::testing::Test {
 protected:
  static void RunWithDrops(ScriptedJob& job, Dice& dice) {
    for (int drop = 0; drop < 5; ++drop) {
      for (int64_t left = dice.Size(8); left > 0 && job.Step(); --left) {
      }
      job.simulation().DropALink(false);
    }
    job.Run();
  }

  ScratchFolder scratch_;
  MarkedPlans plans_{MarkedModel(), Mode::kSync};
};

TEST_F(PreviewedSteps, WhoeverLooksSeesAllTrainersGradientsAndChangesNothing) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = plans_.Any(dice);
    std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    for (Script& script : scripts) {
      for (ScriptedStep& step : script.steps) {
        step.previews = static_cast<int>(dice.Below(3));
        step.has_final_preview = dice.OneIn(2);
        step.collectives = dice.Below(4);
        for (auto& each : step.gradients) each.second.is_skipped = dice.OneIn(5);
        if (dice.OneIn(3)) step.gradients["w"].earlier_values = {0};
      }
    }
    SimulationOptions options = {seed};
    if (seed % 4 == 0) options.checkpoints = {.folder = scratch_ / absl::StrCat(seed), .every = 1};
    ScriptedJob job(plan, scripts, options);
    RunWithDrops(job, dice);
    ExpectSyncSights(job, scripts);
    ExpectAllApplied(job, scripts);
    for (int rank = 0; rank < plan.map.trainers; ++rank) {
      auto previews = job.transcript(rank).previews;
      for (size_t index = 0; index < scripts[rank].steps.size(); ++index) {
        const ScriptedStep& step = scripts[rank].steps[index];
        EXPECT_THAT(previews[index], SizeIs(step.previews + (step.has_final_preview ? 1 : 0)));
        EXPECT_THAT(previews[index], Each(CombinedGradients(plan.map, scripts, index)));
      }
    }
  }
}

TEST_F(PreviewedSteps, ATrainerKnowsThatAPreviewWaitsForItUntilItSendsItsGradients) {
  for (int seed = 0; seed < 50 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const ScriptedStep late = {.pause = std::chrono::seconds(1)};
    const Script asker = {{{.previews = 1, .collectives = 7}, {.previews = 1, .collectives = 9}}};
    ScriptedJob job(plans_.For(2, 2), {asker, {{late, late}}}, {seed});
    client::TrainerNode& other = job.simulation().client(1);
    std::map<int64_t, int64_t> told;  // By the steps that it has begun.
    while (job.Step()) {
      if (const auto collectives = other.previews().awaited_after_collectives()) {
        EXPECT_EQ(told.emplace(other.steps().step(), *collectives).first->second, *collectives);
      }
    }
    EXPECT_EQ(job.Failures(), "");
    EXPECT_THAT(told, ElementsAre(Pair(0, 7), Pair(1, 9)));
  }
}

TEST_F(PreviewedSteps, ASumOverAStepHasExactlyTheTrainersWithSamplesInIt) {
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = plans_.Any(dice);
    std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    std::map<size_t, double> totals;
    for (Script& script : scripts) {
      for (size_t index = 0; index < script.steps.size(); ++index) {
        script.steps[index].sums_samples = true;
        totals[index] += static_cast<double>(script.steps[index].samples);
      }
    }
    SimulationOptions options = {seed};
    if (seed % 4 == 0) options.checkpoints = {.folder = scratch_ / absl::StrCat(seed), .every = 1};
    ScriptedJob job(plan, scripts, options);
    RunWithDrops(job, dice);
    ExpectAllApplied(job, scripts);
    for (int rank = 0; rank < plan.map.trainers; ++rank) {
      std::map<size_t, double> wanted;
      for (size_t index = 0; index < scripts[rank].steps.size(); ++index) {
        if (scripts[rank].steps[index].samples > 0) wanted[index] = totals[index];
      }
      EXPECT_EQ(job.transcript(rank).summed_samples, wanted);
    }
  }
}

TEST_F(PreviewedSteps, AssignedValuesReachEveryTrainerWhileOtherVariablesAreUpdated) {
  for (int seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = plans_.Any(dice);
    const ScriptedGradient skipped = {.is_skipped = true};
    std::vector<Script> scripts(
        plan.map.trainers,
        {{{.gradients = {{"w", skipped}, {"b", {{-1}}}, {"t", skipped}}, .rate = 1}}});
    auto& given = scripts[dice.Below(plan.map.trainers)].steps[0].gradients;
    given["w"] = {.values = {7}, .is_assigned = true};
    given["t"] = {.values = {9}, .ids = {1}, .is_assigned = true};
    ScriptedJob job(plan, scripts, {.seed = seed, .on_gpu = seed % 3 == 0});
    RunWithDrops(job, dice);
    ASSERT_EQ(job.Failures(), "");
    for (int rank = 0; rank < plan.map.trainers; ++rank) {
      const Weights& seen = job.transcript(rank).seen.back();
      EXPECT_THAT(seen.at("w"), Each(7));
      EXPECT_THAT(seen.at("b"), Each(1 + plan.map.trainers));
      for (size_t element = 0; element < seen.at("t").size(); ++element) {
        EXPECT_EQ(seen.at("t")[element], element / 2 == 1 ? 9 : 1);
      }
    }
  }
}

TEST_F(PreviewedSteps, ValuesFromOneTrainerAndAGradientFromAnotherEndTheJob) {
  ScriptedJob job(plans_.For(1, 2),
                  {{{{.gradients = {{"w", {.values = {7}, .is_assigned = true}}}}}}, {{{}}}});
  job.Run();
  EXPECT_THAT(job.Failures(), HasSubstr("trainer 0 updates 'w' itself, but trainer 1 leaves that"));
}

TEST_F(PreviewedSteps, ABroadcastIsDueAfterItsOwnStepWhateverTheTiming) {
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = plans_.Any(dice);
    std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    for (size_t step = 1; step < scripts[0].steps.size(); ++step)
      scripts[0].steps[step].broadcasts = true;
    ScriptedJob job(plan, scripts, {seed});
    RunWithDrops(job, dice);
    ExpectAllApplied(job, scripts);
    for (int rank = 1; rank < plan.map.trainers; ++rank) {
      std::map<int64_t, std::string> wanted;
      const int64_t steps = std::min(std::ssize(scripts[0].steps), std::ssize(scripts[rank].steps));
      for (int64_t step = 2; step <= steps; ++step) wanted[step] = absl::StrCat(step);
      EXPECT_EQ(job.transcript(rank).broadcasts, wanted);
    }
  }
}

}  // namespace
}  // namespace blockmap::test
