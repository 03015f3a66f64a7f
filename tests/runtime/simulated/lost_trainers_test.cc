// Seeded schedules in which a trainer fails at any moment, and the job is saved afterwards.
#include <gmock/gmock.h>

#include "tests/support/locations.h"
#include "tests/support/marked_scripts.h"

namespace blockmap::test {
namespace {

using std::chrono::milliseconds;
using ::testing::HasSubstr;
using Health = Simulation::Process::Health;

void RunFor(ScriptedJob& job, connection::Duration time) {
  for (time += job.simulation().now(); job.simulation().now() < time && job.Step();) {
  }
}

// Trainer 1 is slow to take its last step, so that it can be lost before it has finished.
std::vector<Script> ScriptsOfThree(Dice& dice) {
  std::vector<Script> scripts;
  while (scripts.empty() || scripts[1].steps.size() < kMaxSteps) scripts = RandomScripts(dice, 3);
  for (Script& script : scripts) {
    for (ScriptedStep& step : script.steps) step.pause = milliseconds(dice.OneIn(4) ? 50 : 0);
  }
  scripts[1].steps.back().pause = std::chrono::seconds(2);
  return scripts;
}

void RunIntoTheStepsOfTrainer1(ScriptedJob& job, Dice& dice) {
  for (int rank = 0; rank < 3; ++rank) {
    while (job.transcript(rank).seen.empty()) ASSERT_TRUE(job.Step());
  }
  for (int64_t left = dice.Below(300); left > 0; --left) {
    if (job.transcript(1).seen.size() == kMaxSteps || !job.Step()) break;
  }
}

class LostTrainers : public ::testing::Test {
 protected:
  SimulationOptions Options(int seed, std::optional<int64_t> every) const {
    return {.seed = seed,
            .checkpoints = {.folder = scratch_ / absl::StrCat(seed), .every = every, .keep = 100}};
  }

  static void ExpectWholeSteps(const SimulationOptions& options,
                               const std::vector<Script>& scripts) {
    for (const SavedMoment& moment : ReadCheckpoints(options.checkpoints.folder)) {
      ASSERT_EQ(moment.weights, WeightsAfter(scripts, moment.steps));
      for (const int rank : {0, 2}) EXPECT_EQ(moment.states[rank], moment.steps[rank]);
      EXPECT_LE(moment.states[1], moment.steps[1]);
    }
  }

  static void ExpectResumesToTheEnd(const Plan& plan, SimulationOptions options,
                                    const std::vector<Script>& scripts) {
    options.checkpoints.resume = true;
    ScriptedJob job(plan, scripts, options);
    job.Run();
    ASSERT_EQ(job.Failures(), "");
    ExpectLastWeights(job, scripts);
  }

  ScratchFolder scratch_;
  MarkedPlans sync_{MarkedModel(), Mode::kSync};
  MarkedPlans async_{MarkedModel(), Mode::kAsync};
};

TEST_F(LostTrainers, AnAsyncCheckpointHoldsEachStepOfADeadTrainerWholeOrNotAtAll) {
  for (int seed = 0; seed < 80 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const std::vector<Script> scripts = ScriptsOfThree(dice);
    const SimulationOptions options =
        Options(seed, dice.OneIn(2) ? std::optional(1) : std::nullopt);
    {
      ScriptedJob job(async_.For(2 + dice.Below(3), 3), scripts, options);
      RunIntoTheStepsOfTrainer1(job, dice);
      Simulation::Process& victim = job.simulation().trainer_process(1);
      if (dice.OneIn(4)) {
        victim.health = Health::kStopped;
      } else {
        job.simulation().Kill(victim);
      }
      // Otherwise the others finish, and the job is saved at its end.
      if (dice.OneIn(2)) job.simulation().Request(0, SaveRequest::kSaveAndStop);
      job.Run();
    }
    ExpectWholeSteps(options, scripts);
    ExpectResumesToTheEnd(async_.For(2, 3), options, scripts);
  }
}

TEST_F(LostTrainers, OneThatComesBackDuringSlowSavesTakesEachStepOnce) {
  for (int seed = 0; seed < 80 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const std::vector<Script> scripts = ScriptsOfThree(dice);
    SimulationOptions options = Options(seed, 1);
    options.disk_time = milliseconds(dice.OneIn(2) ? 0 : 700);
    ScriptedJob job(async_.For(2 + dice.Below(3), 3), scripts, options);
    RunIntoTheStepsOfTrainer1(job, dice);
    job.simulation().Kill(job.simulation().trainer_process(1));
    RunFor(job, milliseconds(100));
    job.Restart(1);
    job.Run();
    ASSERT_EQ(job.Failures(), "");
    ExpectLastWeights(job, scripts);
    ExpectWholeSteps(options, scripts);
  }
}

TEST_F(LostTrainers, NoSyncStepIsSavedWithoutOneThatHasNotFinished) {
  for (int seed = 0; seed < 45 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const std::vector<Script> scripts = ScriptsOfThree(dice);
    const SimulationOptions options = Options(seed, 1);
    {
      ScriptedJob job(sync_.For(1 + dice.Below(3), 3), scripts, options);
      RunIntoTheStepsOfTrainer1(job, dice);
      Simulation::Process& victim = job.simulation().trainer_process(1);
      if (seed % 3 == 0) {
        job.simulation().Kill(victim);
      } else if (seed % 3 == 1 || !job.simulation().client(1).Leave().ok()) {
        job.simulation().client(1).Abort("its script failed");
      }
      if (seed % 3 != 0) job.simulation().AfterCall(victim);
      job.Run();
      EXPECT_THAT(job.Failures(), HasSubstr("pserver 0: trainer 1"));
    }
    for (const SavedMoment& moment : ReadCheckpoints(options.checkpoints.folder)) {
      ASSERT_EQ(moment.weights, WeightsAfter(scripts, std::ranges::max(moment.steps)));
    }
    ExpectResumesToTheEnd(sync_.For(2, 3), options, scripts);
  }
}

}  // namespace
}  // namespace blockmap::test
