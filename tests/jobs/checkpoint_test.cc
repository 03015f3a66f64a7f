// Saving, resuming and exporting, through the commands.

#include <sys/stat.h>

#include <csignal>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "tests/support/arrays.h"
#include "tests/support/plans.h"
#include "tests/support/state_job.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

using Checkpoints = StateJob;

TEST_F(Checkpoints, ResumingOnOtherPserversGivesTheBitsOfAnUnbrokenRun) {
  const FlagValues first = {{"--steps", "3"}, {"--resume", kOn}, {"--pservers", "3"}};
  EXPECT_THAT(Train("run", first), HasSubstr("no checkpoint in"));
  EXPECT_THAT(Train("run", {{"--steps", "7"}, {"--resume", kOn}, {"--pservers", "1"}}),
              HasSubstr("resuming from the checkpoint"));
  Train("run", {{"--resume", kOn}, {"--pservers", "9"}, {"--transport", "tcp"}});
  EXPECT_EQ(WeightBytes("run"), WeightBytesAfter(12));
  EXPECT_THAT(Train("run", {{"--resume", kOn}}), HasSubstr("no step is left"));
  EXPECT_EQ(WeightBytes("run"), WeightBytes("unbroken"));
  EXPECT_THAT(SavedSteps("run"), ElementsAre(12, 7, 3));
}

TEST_F(Checkpoints, TheStoredOneOfVersionOneResumes) {
  fs::create_directories(scratch_ / "run/checkpoints");
  fs::copy(SourcePath("tests/fixtures/formats/checkpoint_v1"), scratch_ / "run/checkpoints/step-6");
  EXPECT_THAT(Train("run", {{"--resume", kOn}}), HasSubstr("going on after step 6"));
  WeightBytesAfter(12);
  const Arrays resumed = ReadArrays(scratch_ / "run/weights.safetensors");
  // Another machine's first six steps may have rounded otherwise.
  for (const auto& [name, array] : ReadArrays(scratch_ / "unbroken/weights.safetensors")) {
    EXPECT_THAT(resumed.at(name).values,
                ::testing::Pointwise(::testing::DoubleNear(1e-5), array.values));
  }
}

TEST_F(Checkpoints, AreSavedEverySoManyStepsAndTheNewestKept) {
  Train("run", {{"--checkpoint-every", "5"}, {"--keep", "2"}});
  EXPECT_THAT(SavedSteps("run"), ElementsAre(12, 10));
  const Outcome verified = RunBlockmap({"verify", scratch_ / "run/checkpoints"});
  EXPECT_EQ(verified.status, 0);
  EXPECT_THAT(verified.out, HasSubstr("step-10 is sound"));
  EXPECT_THAT(
      RunBlockmap({"inspect", scratch_ / "run/checkpoints/step-10"}).out,
      AllOf(HasSubstr("w_moment1_0"), HasSubstr("frozen"), HasSubstr("trainer 1: 10 steps")));
}

TEST_F(Checkpoints, ADamagedOneIsNamedAndTheOneBeforeIsUsed) {
  Train("run", {{"--checkpoint-every", "2"}, {"--steps", "8"}});
  std::fstream(scratch_ / "run/checkpoints/step-8/pserver_1.safetensors").seekp(-2, std::ios::end)
      << "!";
  fs::remove(scratch_ / "run/checkpoints/step-6/manifest.json");
  EXPECT_EQ(RunBlockmap({"verify", scratch_ / "run"}).status, 1);
  EXPECT_THAT(Train("run", {{"--resume", kOn}, {"--steps", "5"}, {"--keep", "1"}}),
              AllOf(HasSubstr("step-8' is damaged: bytes 0 to "), HasSubstr("step-6' is damaged"),
                    HasSubstr("going on after step 4")));
  EXPECT_EQ(WeightBytes("run"), WeightBytesAfter(5));
  EXPECT_THAT(SavedSteps("run"), ElementsAre(5));
  EXPECT_TRUE(fs::exists(scratch_ / "run/checkpoints/step-8/pserver_0.safetensors"));
  const Outcome verified = RunBlockmap({"verify", scratch_ / "run"});
  EXPECT_EQ(verified.status, 0);
  EXPECT_THAT(verified.out, HasSubstr("step-8 was set aside as damaged"));

  fs::remove(scratch_ / "run/checkpoints/step-5/frozen.safetensors");
  EXPECT_THAT(Refused("run", {{"--resume", kOn}}), HasSubstr("is whole"));
}

TEST_F(Checkpoints, WhatCannotGoOnIsRefusedBeforeTheFolderIsTouched) {
  Train("run");
  const std::string weights = WeightBytes("run");
  EXPECT_THAT(Refused("run"), HasSubstr("holds checkpoints, up to step-12; add --resume"));
  EXPECT_THAT(Refused("run", {{"--resume", kOn}, {"--batch-size", "6"}}),
              AllOf(HasSubstr("--batch-size 5"), HasSubstr("--batch-size 6"),
                    HasSubstr("--continue-from")));
  EXPECT_THAT(Refused("run", {{"--resume", kOn}, {"--seed", "1"}}), HasSubstr("--seed 1"));
  std::vector<std::string> other =
      Words("run", {{"--resume", kOn},
                    {"--startup", FixturePath("sgd_v1/startup.pb")},
                    {"--data", WriteArrays(scratch_ / "wide", {{"x", RandomArray({7, 64}, 1)},
                                                               {"y", RandomArray({7, 1}, 2)}})}});
  other[1] = FixturePath("sgd_v1/main.pb");
  EXPECT_THAT(RunBlockmap(other).err,
              AllOf(HasSubstr("of another model"),
                    HasSubstr("'w' is float32 [4, 6] there and float32 [64, 320] in the program")));
  EXPECT_EQ(WeightBytes("run"), weights);

  Train("run", {{"--start-over", kOn}, {"--steps", "2"}});
  EXPECT_THAT(SavedSteps("run"), ElementsAre(2));
  EXPECT_EQ(RunBlockmap({"verify", scratch_ / "run/checkpoints/earlier/1/step-12"}).status, 0);
}

TEST_F(Checkpoints, ContinuingKeepsStateAndCountersAndStartsTheDataAnew) {
  Train("monday", {{"--steps", "7"}});
  const std::string state = scratch_ / "state.safetensors";
  ASSERT_EQ(RunBlockmap({"export", scratch_ / "monday", "--with-state", "--out", state}).status, 0);
  FlagValues flags = {{"--batch-size", "4"}, {"--trainers", "3"}};
  const std::string from_state = [&, flags]() mutable {
    flags["--init"] = state;
    return WeightBytesAfter(5, flags);
  }();
  flags.insert({{"--continue-from", scratch_ / "monday"}, {"--resume", kOn}});
  for (const char* steps : {"2", "5"}) {
    flags["--steps"] = steps;
    Train("tuesday", flags);
  }
  EXPECT_EQ(WeightBytes("tuesday"), from_state);
  ASSERT_EQ(RunBlockmap({"export", scratch_ / "tuesday", "--with-state", "--out", state}).status,
            0);
  EXPECT_THAT(ReadArrays(state).at("@LR_DECAY_COUNTER@").values, ElementsAre(11));
}

TEST_F(Checkpoints, AFrozenLayerOfAWarmStartIsExportedAsItWasLoaded) {
  const fs::path init = WriteArrays(scratch_ / "init", {{"frozen", RandomArray({6, 6}, 1)}});
  Train("run", {{"--init", init}, {"--steps", "2"}});
  Train("run", {{"--resume", kOn}, {"--steps", "5"}});
  ASSERT_EQ(RunBlockmap({"export", scratch_ / "run", "--out", scratch_ / "export"}).status, 0);
  const Arrays exported = ReadArrays(scratch_ / "export");
  EXPECT_EQ(exported.at("frozen").values, ReadArrays(init).at("frozen").values);
  EXPECT_FALSE(exported.contains("w_moment1_0"));
  for (const auto& [name, array] : ReadArrays(scratch_ / "run/weights.safetensors")) {
    EXPECT_EQ(exported.at(name).values, array.values) << name;
  }
}

TEST_F(Checkpoints, AWarmStartFromPaddlesFolderKeepsItsValuesAndMissesNoParameter) {
  const fs::path folder = scratch_ / "persistables";
  fs::copy(SourcePath("tests/fixtures/formats/persistables"), folder);
  std::ofstream(folder / ".DS_Store") << "not a tensor";
  Train("run", {{"--init", folder}, {"--steps", "0"}, {"--seed", "9"}, {"--pservers", "3"}});
  ASSERT_EQ(
      RunBlockmap({"export", scratch_ / "run", "--format", "paddle", "--out", scratch_ / "out"})
          .status,
      0);
  for (const fs::directory_entry& entry : fs::directory_iterator(scratch_ / "out")) {
    EXPECT_EQ(ReadFile(entry.path()), ReadFile(folder / entry.path().filename())) << entry;
  }
  fs::remove(folder / "out_w");
  EXPECT_THAT(Refused("other", {{"--init", folder}}), HasSubstr("has no file for 'out_w'"));
}

TEST_F(Checkpoints, LinksAreFollowedAndNothingButAFileIsReplaced) {
  fs::create_directories(scratch_ / "disk");
  fs::create_directories(scratch_ / "run");
  fs::create_directory_symlink("../disk", scratch_ / "run/checkpoints");
  Train("run", {{"--steps", "3"}});
  Train("run", {{"--steps", "2"}, {"--start-over", kOn}, {"--continue-from", scratch_ / "run"}});
  EXPECT_TRUE(fs::exists(scratch_ / "disk/step-2") &&
              fs::exists(scratch_ / "disk/earlier/1/step-3"));

  std::ofstream(scratch_ / "target") << "old";
  fs::create_symlink("target", scratch_ / "link");
  EXPECT_EQ(RunBlockmap({"export", scratch_ / "run", "--out", scratch_ / "link"}).status, 0);
  EXPECT_TRUE(ReadArrays(scratch_ / "target").contains("w"));
  ASSERT_EQ(mkfifo((scratch_ / "pipe").c_str(), 0600), 0);
  EXPECT_EQ(RunBlockmap({"export", scratch_ / "run", "--out", scratch_ / "pipe"}).status, 2);
  EXPECT_TRUE(fs::is_fifo(scratch_ / "pipe"));
}

TEST_F(Checkpoints, Sigusr1SavesAndSigtermSavesAndStops) {
  const std::unique_ptr<Process> train = StartEndless("run");
  train->Signal(SIGUSR1);
  ASSERT_TRUE(Logs(*train, "saved the checkpoint"));
  train->Signal(SIGTERM);
  EXPECT_EQ(train->Wait().status, 128 + SIGTERM);
  const std::vector<int64_t> steps = SavedSteps("run");
  ASSERT_EQ(steps.size(), 2);
  Train("run", {{"--resume", kOn}, {"--steps", absl::StrCat(steps[0] + 3)}});
  EXPECT_EQ(WeightBytes("run"), WeightBytesAfter(steps[0] + 3));
}

TEST_F(Checkpoints, FewerAsyncTrainersGoOnFromTheOneFurthestBehindInTheData) {
  // The third never has a sample, and so is at the end of the data without having taken a step.
  FlagValues flags = {{"--mode", "async"},
                      {"--batch-size", "2"},
                      {"--trainers", "3"},
                      {"--steps", "200000"},
                      {"--resume", kOn}};
  const std::unique_ptr<Process> first = StartEndless("run", flags);
  ASSERT_TRUE(Eventually([&] {
    return absl::StrContains(ReadFile(scratch_ / "run/log/workerlog.2").value_or(""),
                             "step: 200000/");
  }));
  first->Signal(SIGTERM);
  first->Wait();
  flags["--trainers"] = "2";
  EXPECT_THAT(StartEndless("run", flags)->ErrSoFar(), HasSubstr("going on after step"));
}

TEST_F(Checkpoints, TrainGoesOnByItselfAfterKillsUntilItsRestartsAreUsedUp) {
  const std::unique_ptr<Process> train =
      StartEndless("run", {{"--max-restarts", "2"}, {"--checkpoint-every", "10"}});
  for (const int victim : {0, 3, 1}) {
    const int64_t before = SavedSteps("run").empty() ? 0 : SavedSteps("run")[0];
    ASSERT_TRUE(Eventually(
        [&] { return SavedSteps("run").size() > 1 && SavedSteps("run")[0] > before + 20; }));
    ASSERT_EQ(kill(ChildrenOf(train->pid()).at(victim), SIGKILL), 0);
  }
  const Outcome outcome = train->Wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("pserver 0 was killed by SIGKILL; starting the job again"),
                    HasSubstr("trainer 1 was killed by SIGKILL; starting it again"),
                    HasSubstr("pserver 1 was killed by SIGKILL, after 2 restarts")));
  const int64_t last = SavedSteps("run")[0] + 1;
  Train("run", {{"--resume", kOn}, {"--steps", absl::StrCat(last)}});
  EXPECT_EQ(WeightBytes("run"), WeightBytesAfter(last));
}

TEST_F(Checkpoints, TrainStartsOnlyTheAsyncTrainerThatWasKilled) {
  const std::unique_ptr<Process> train =
      StartEndless("run", {{"--max-restarts", "1"}, {"--mode", "async"}});
  const std::vector<pid_t> before = ChildrenOf(train->pid());
  ASSERT_EQ(kill(before.at(2), SIGKILL), 0);
  ASSERT_TRUE(Logs(*train, "trainer 0: going on after step ")) << train->ErrSoFar();
  EXPECT_THAT(ChildrenOf(train->pid()), ::testing::IsSupersetOf({before[0], before[1], before[3]}));
}

}  // namespace
}  // namespace blockmap::test
