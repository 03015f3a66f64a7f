// Seeded schedules in which trainers put off checkpoints, and meet in AllReduces meanwhile.
#include <gmock/gmock.h>

#include "tests/support/locations.h"
#include "tests/support/marked_scripts.h"

namespace blockmap::test {
namespace {

using std::chrono::milliseconds;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;

// Epochs of `epoch_steps` steps, at whose starts alone the trainer can be saved.
Script Epochs(int epochs, int epoch_steps, milliseconds pause) {
  Script script;
  for (int step = 0; step < epochs * epoch_steps; ++step) {
    script.steps.push_back(
        {.gradients = {{"w", {{1}}}}, .pause = pause, .postpones = step % epoch_steps != 0});
  }
  return script;
}

class PostponedSaves : public ::testing::Test {
 protected:
  SimulationOptions Options(int seed, std::optional<int64_t> every) const {
    return {.seed = seed,
            .checkpoints = {.folder = scratch_ / absl::StrCat(seed), .every = every, .keep = 100}};
  }

  ScratchFolder scratch_;
  MarkedPlans sync_{MarkedModel(), Mode::kSync};
  MarkedPlans async_{MarkedModel(), Mode::kAsync};
};

TEST_F(PostponedSaves, ACheckpointHoldsOnlyPointsThatEveryTrainerCanResumeFrom) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const Plan& plan = (seed % 3 == 0 ? sync_ : async_).Any(dice);
    std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    for (Script& script : scripts) {
      for (ScriptedStep& step : script.steps) {
        step.postpones = dice.OneIn(2);
        step.all_reduces = seed % 2 == 0 && dice.OneIn(3) ? 1 : 0;
      }
    }
    SimulationOptions options = Options(seed, 1 + dice.Below(2));
    if (seed % 3 == 1) options.staleness = dice.Below(2);
    if (dice.OneIn(3)) options.disk_time = milliseconds(200);
    ScriptedJob job(plan, scripts, options);
    job.Run();
    ExpectAllApplied(job, scripts);
    const std::vector<SavedMoment> saved = ReadCheckpoints(options.checkpoints.folder);
    for (const SavedMoment& moment : saved) {
      ASSERT_EQ(moment.weights, WeightsAfter(scripts, moment.states));
      for (size_t rank = 0; rank < scripts.size(); ++rank) {
        const auto next = scripts[rank].steps.begin() + moment.states[rank];
        EXPECT_TRUE(next == scripts[rank].steps.end() || !next->postpones);
      }
    }
    ASSERT_FALSE(saved.empty());
    EXPECT_EQ(saved.back().weights, WeightsAfter(scripts, kMaxSteps));
  }
}

TEST_F(PostponedSaves, ASyncJobSavesAtTheFirstStepThatSuitsAllAndWritesNothingBefore) {
  for (int seed = 0; seed < 10; ++seed) {
    const SimulationOptions options = Options(seed, 1);
    // The fourth pserver has no block.
    ScriptedJob job(sync_.For(4, 3), {Epochs(6, 2, {}), Epochs(4, 3, {}), Epochs(12, 1, {})},
                    options);
    while (job.simulation().server(0).steps() == 0) ASSERT_TRUE(job.Step());
    // It would fail any save until then, and that is logged.
    job.simulation().disk().FailAfter(0, true);
    while (job.simulation().server(0).steps() < 6) ASSERT_TRUE(job.Step());
    job.simulation().disk().FailAfter(std::numeric_limits<int>::max(), false);
    job.Run();
    ASSERT_EQ(job.Failures(), "");
    EXPECT_THAT(job.simulation().processes()[0].log, ::testing::Not(HasSubstr("not saved")));
    EXPECT_THAT(ReadCheckpoints(options.checkpoints.folder),
                ElementsAre(Field(&SavedMoment::states, ElementsAre(6, 6, 6)),
                            Field(&SavedMoment::states, ElementsAre(12, 12, 12))));
  }
}

TEST_F(PostponedSaves, AsyncTrainersWaitForALongEpochWithoutTimingOutAndThenStop) {
  for (int seed = 0; seed < 6; ++seed) {
    SimulationOptions options = Options(seed, 5);
    options.job.step_timeout = std::chrono::seconds(1);
    if (seed % 2 == 0) options.staleness = 1;
    ScriptedJob job(async_.For(2, 2),
                    {Epochs(90, 1, milliseconds(100)), Epochs(3, 30, milliseconds(100))}, options);
    while (job.transcript(1).seen.size() < 15) ASSERT_TRUE(job.Step());
    job.simulation().Request(1, SaveRequest::kSaveAndStop);
    job.Run();
    EXPECT_THAT(job.Failures(), HasSubstr("was told to stop, and has saved step"));
    // Trainer 0 waits from its fifth step or so, unless that would break the staleness.
    const int least = options.staleness ? 28 : 0;
    const auto first = ::testing::AllOf(::testing::Ge(least), ::testing::Lt(least + 10));
    EXPECT_THAT(ReadCheckpoints(options.checkpoints.folder),
                ElementsAre(Field(&SavedMoment::states, ElementsAre(first, 30))));
  }
}

TEST_F(PostponedSaves, ATrainerThatPostponesAndThenStallsIsNamedByTheStepTimeout) {
  SimulationOptions options = Options(0, 2);
  options.job.step_timeout = std::chrono::seconds(1);
  std::vector<Script> scripts = {Epochs(30, 1, milliseconds(100)),
                                 Epochs(1, 30, milliseconds(100))};
  scripts[1].steps[10].pause = std::chrono::seconds(5);
  ScriptedJob job(async_.For(2, 2), scripts, options);
  job.Run();
  EXPECT_THAT(job.Failures(), ::testing::ContainsRegex("timed out: pserver . waited .* trainer 1"));
}

TEST_F(PostponedSaves, ASaveThatTheTrainersMakeTogetherHoldsThatVeryMoment) {
  for (int seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    std::vector<Script> scripts = {Epochs(1, 6, {}),
                                   Epochs(seed % 2 == 0 ? 1 : 6, seed % 2 == 0 ? 6 : 1, {})};
    for (const auto& [rank, step] : {std::pair(0, 2), std::pair(1, 4)}) {
      scripts[rank].steps[step].all_reduces = 2;
      scripts[rank].steps[step].saves = true;
    }
    SimulationOptions options = Options(seed, seed % 5 == 0 ? std::nullopt : std::optional(1));
    if (seed % 3 == 1) options.staleness = 1;
    ScriptedJob job((seed % 3 == 0 ? sync_ : async_).For(2, 2), scripts, options);
    job.Run();
    ASSERT_EQ(job.Failures(), "");
    EXPECT_THAT(ReadCheckpoints(options.checkpoints.folder),
                Contains(Field(&SavedMoment::states, ElementsAre(2, 4))));
  }
}

}  // namespace
}  // namespace blockmap::test
