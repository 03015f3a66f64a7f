// Seeded schedules: whenever a save is asked for, it holds one moment of the job.
#include <gmock/gmock.h>

#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/reader.h"
#include "tests/support/locations.h"
#include "tests/support/marked_scripts.h"

namespace blockmap::test {
namespace {

using ::testing::HasSubstr;

class Moments : public ::testing::Test {
 protected:
  SimulationOptions Options(int seed, std::optional<int64_t> every) const {
    return {.seed = seed,
            .on_gpu = seed % 5 == 0,
            .checkpoints = {.folder = scratch_ / absl::StrCat(seed), .every = every, .keep = 100}};
  }

  // Returns the steps of the checkpoints, newest first.
  static std::vector<int64_t> CheckAll(const std::filesystem::path& folder,
                                       const std::vector<Script>& scripts) {
    std::vector<int64_t> steps;
    const std::vector<checkpoint::Label> labels = checkpoint::List(folder).value();
    for (const checkpoint::Label& label : labels) {
      SCOPED_TRACE(label.Text());
      const checkpoint::Manifest manifest = checkpoint::ReadManifest(folder / label.Text()).value();
      checkpoint::Reader reader(folder / label.Text(), manifest);
      std::vector<Script> done = scripts;
      for (size_t rank = 0; rank < done.size(); ++rank) {
        const checkpoint::SavedTrainer& trainer = manifest.trainers.at(rank);
        done[rank].steps.resize(trainer.steps);
        if (trainer.steps == 0) continue;
        EXPECT_EQ(reader.ReadTensors(trainer.file)->notes(), absl::StrCat("after ", trainer.steps));
      }
      for (const auto& [name, expected] : WeightsAfter(done, kMaxSteps)) {
        std::vector<float> values(expected.size());
        EXPECT_EQ(
            reader.Read(manifest.tensors.at(name), 0, std::as_writable_bytes(std::span(values))),
            absl::OkStatus());
        EXPECT_EQ(std::vector<double>(values.begin(), values.end()), expected) << name;
      }
      steps.push_back(manifest.step);
    }
    return steps;
  }

  ScratchFolder scratch_;
  MarkedPlans sync_{MarkedModel(), Mode::kSync};
  MarkedPlans async_{MarkedModel(), Mode::kAsync};
};

TEST_F(Moments, EveryShardHoldsJustThePushesThatTheManifestCounts) {
  for (int seed = 0; seed < 250 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const bool is_sync = seed % 2 == 0;
    const Plan& plan = (is_sync ? sync_ : async_).Any(dice);
    const std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    const int64_t every = 1 + dice.Below(3);
    SimulationOptions options = Options(seed, every);
    if (!is_sync && dice.OneIn(2)) options.staleness = dice.Below(2);
    ScriptedJob job(plan, scripts, options);
    for (int64_t left = dice.Size(10); left > 0 && job.Step(); --left) {
    }
    job.simulation().Request(static_cast<int>(dice.Below(std::ssize(plan.pservers))),
                             SaveRequest::kSave);
    job.Run();
    ExpectAllApplied(job, scripts);
    const std::vector<int64_t> steps = CheckAll(options.checkpoints.folder, scripts);
    ASSERT_EQ(steps.at(0), job.simulation().server(0).steps());
    for (int64_t step = every; is_sync && step <= steps[0]; step += every) {
      EXPECT_THAT(steps, ::testing::Contains(step));
    }
  }
}

TEST_F(Moments, AJobThatIsStoppedGoesOnWithOtherPserversAndMissesNoPush) {
  int stopped = 0;
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    MarkedPlans& plans = seed % 2 == 0 ? sync_ : async_;
    const Plan& plan = plans.Any(dice);
    std::vector<Script> scripts = RandomScripts(dice, plan.map.trainers);
    for (Script& script : scripts) {
      for (ScriptedStep& step : script.steps) step.pause = std::chrono::milliseconds(100);
    }
    SimulationOptions options = Options(seed, std::nullopt);
    {
      ScriptedJob job(plan, scripts, options);
      while (job.simulation().server(0).steps() == 0 && job.Step()) {
      }
      job.simulation().Request(static_cast<int>(dice.Below(std::ssize(plan.pservers))),
                               SaveRequest::kSaveAndStop);
      job.Run();
      if (!job.Failures().empty()) {
        ++stopped;
        EXPECT_THAT(job.Failures(), HasSubstr("was told to stop, and has saved step "));
      }
      ASSERT_EQ(CheckAll(options.checkpoints.folder, scripts).at(0),
                job.simulation().server(0).steps());
    }
    options.checkpoints.resume = true;
    ScriptedJob job(plans.For(1 + dice.Below(4), plan.map.trainers), scripts, options);
    job.Run();
    ASSERT_EQ(job.Failures(), "");
    ExpectLastWeights(job, scripts);
    EXPECT_THAT(job.transcript(0).restored_notes, HasSubstr("after "));
  }
  EXPECT_GT(stopped, 50);
}

TEST_F(Moments, ATrainerThatComesLatePutsOffNoSaveAndKeepsNoNotesOfOtherData) {
  const Plan& plan = async_.For(2, 2);
  const ScriptedStep step = {.gradients = {{"w", {{1}}}}, .pause = std::chrono::milliseconds(100)};
  const std::vector<Script> scripts(2, {std::vector(150, step)});
  const SimulationOptions monday = Options(1, std::nullopt);
  RunScripts(plan, {{{step}}, {{step}}}, monday);

  SimulationOptions options = Options(2, 50);
  options.checkpoints.continue_from = monday.checkpoints.folder;
  options.staleness = 1;
  ScriptedJob job(plan, scripts, options);
  Simulation& simulation = job.simulation();
  simulation.trainer_process(1).health = Simulation::Process::Health::kStopped;
  while (job.transcript(0).seen.size() < 60) ASSERT_TRUE(job.Step());
  const std::filesystem::path first = checkpoint::Locate(options.checkpoints.folder).value();
  const checkpoint::Manifest manifest = checkpoint::ReadManifest(first).value();
  EXPECT_EQ(checkpoint::Reader(first, manifest).ReadTensors(manifest.trainers[1].file)->notes(),
            "");

  job.Restart(1);
  while (job.transcript(1).seen.size() < 3) ASSERT_TRUE(job.Step());
  simulation.Request(0, SaveRequest::kSaveAndStop);
  job.Run(std::chrono::seconds(1));
  EXPECT_THAT(job.Failures(), HasSubstr("has saved step"));
}

TEST_F(Moments, AFailedSaveIsReportedAndOnlyTheLastOneFailsTheJob) {
  const std::vector<Script> scripts = {
      {std::vector<ScriptedStep>(3, {.gradients = {{"w", {{1}}}}})}};
  for (const bool for_good : {false, true}) {
    ScriptedJob job(sync_.For(2, 1), scripts, Options(for_good ? 1 : 2, 1));
    while (job.simulation().server(0).steps() == 0) ASSERT_TRUE(job.Step());
    job.simulation().disk().FailAfter(2, for_good);
    job.Run();
    EXPECT_THAT(job.simulation().processes()[0].log,
                ::testing::ContainsRegex("checkpoint of step 1 was not saved: .*No space left"));
    EXPECT_EQ(job.transcript(0).seen.size(), 4);
    EXPECT_EQ(job.simulation().pserver(0).node().outcome()->ok(), !for_good);
  }
}

TEST_F(Moments, APserverThatSavesOrLoadsForLongIsNotDeadAndNoStepTimesOut) {
  const std::vector<Script> scripts(2,
                                    {std::vector<ScriptedStep>(3, {.gradients = {{"w", {{1}}}}})});
  for (int seed = 0; seed < 8; ++seed) {
    SimulationOptions options = Options(seed, 1);
    options.job.step_timeout = std::chrono::seconds(1);
    options.disk_time = std::chrono::seconds(10);
    ScriptedJob job(sync_.For(2, 2), scripts, options);
    job.Run(std::chrono::minutes(5));
    EXPECT_EQ(job.Failures(), "");
    EXPECT_GT(job.simulation().now(), std::chrono::seconds(40));
  }
}

}  // namespace
}  // namespace blockmap::test
