// A launched job that has no --checkpoints keeps what would otherwise end with its pservers.
#include <csignal>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/files.h"
#include "launcher/job/unused_checkpoints.h"
#include "tests/support/folder_state.h"
#include "tests/support/launched_job.h"
#include "tests/support/plans.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::SizeIs;

constexpr const char* kDefaultFolder = "blockmap-checkpoints";

class DefaultSaving : public LaunchedJob {
 protected:
  static constexpr int64_t kSamples = 24;

  DefaultSaving() {
    std::vector<int64_t> ids(kSamples);
    std::iota(ids.begin(), ids.end(), 0);
    WriteTensors("ids",
                 {{"ids", proto::VarType::INT64, {kSamples, 1}, BytesOf(ids)},
                  {"y", proto::VarType::FP32, {kSamples, 1}, BytesOf(std::vector(kSamples, 1.F))}});
    PlanTable("sparse_embedding_v2");
  }

  static void PlanTable(const std::string& fixture) {
    const Outcome outcome = RunBlockmap({"transpile", FixturePath(fixture) / "main.pb", "--startup",
                                         FixturePath(fixture) / "startup.pb", "--pservers=2",
                                         "--trainers=2", "--out=table"});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }

  // Without a --plan its trainer sends one, as a script's does. Its --weights is there to be
  // compared with.
  Words TableJob(FlagValues flags = {}, const std::string& steps = "2") const {
    flags.insert({{"--plan", "table"}, {"--init", ""}, {"--pservers", "2"}, {"--trainers", "2"}});
    Words trainer = Trainer(
        {{"--data", scratch_ / "ids"}, {"--init", ""}, {"--steps", steps}, {"--log-every", "1"}});
    if (flags.at("--plan").empty()) trainer.push_back(scratch_ / "table");
    return LaunchWords(trainer, flags);
  }

  static std::vector<fs::path> SavedJobs(const fs::path& working_folder = "") {
    std::error_code absent;
    return {fs::directory_iterator(working_folder / kDefaultFolder, absent), {}};
  }

  // That the checkpoint has the trainer's weights: a job that starts from it writes the same.
  void ExpectKept(const Outcome& outcome, const fs::path& folder) const {
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("step-2 is saved in"), HasSubstr(folder.string())));
    const std::string trained = RunFile("weights.safetensors");
    fs::remove(weights_);
    const Outcome copy = RunBlockmap(TableJob({{"--checkpoints", folder}, {"--resume", kOn}}));
    ASSERT_EQ(copy.status, 0) << copy.err;
    EXPECT_THAT(copy.out, HasSubstr("no step is left"));
    EXPECT_TRUE(RunFile("weights.safetensors") == trained);
  }

  const WorkingFolder here_{scratch_.path()};
};

TEST_F(DefaultSaving, KeepsHashedAndRowTablesOfPlansAndScripts) {
  for (const char* fixture : {"sparse_embedding_v2", "lazy_adam_v2"}) {
    PlanTable(fixture);
    for (const char* plan : {"table", ""}) {
      SCOPED_TRACE(absl::StrCat(fixture, " --plan=", plan));
      fs::remove_all(kDefaultFolder);
      const Outcome outcome = RunBlockmap(TableJob({{"--plan", plan}}));
      ASSERT_THAT(SavedJobs(), SizeIs(1)) << outcome.err;
      ExpectKept(outcome, SavedJobs()[0]);
    }
  }
}

TEST_F(DefaultSaving, TheSameLineTrainsAnewAndKeepsBothResults) {
  ASSERT_EQ(RunBlockmap(TableJob()).status, 0);
  const fs::path first = SavedJobs().at(0);
  const auto kept = FolderState(first);
  fs::remove_all(logs_);
  const Outcome again = RunBlockmap(TableJob());
  ASSERT_EQ(again.status, 0) << again.err;
  EXPECT_THAT(again.out, HasSubstr("step: 1/2"));
  EXPECT_EQ(FolderState(first), kept);
  ASSERT_THAT(SavedJobs(), SizeIs(2));
  for (const fs::path& job : SavedJobs()) EXPECT_EQ(RunBlockmap({"verify", job}).status, 0);
}

TEST_F(DefaultSaving, SavesNothingIfToldSoOrIfNothingIsAtRisk) {
  for (const Words& words : {TableJob({{"--no-checkpoints", kOn}}),
                             TableJob({{"--no-checkpoints", kOn}, {"--plan", ""}}),
                             TableJob({{"--checkpoints", "named"}}), LaunchWords(Trainer())}) {
    const Outcome outcome = RunBlockmap(words);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, Not(HasSubstr(kDefaultFolder)));
    EXPECT_FALSE(fs::exists(kDefaultFolder));
  }
}

TEST_F(DefaultSaving, AJobThatSavesNothingLeavesNoFolder) {
  const Outcome outcome = Launch(Script(R"(
      until grep -qs listening $0/log/serverlog.0; do sleep 0.01; done; exit 3)"),
                                 {{"--plan", "table"}, {"--init", ""}, {"--grace", "10ms"}});
  EXPECT_EQ(outcome.status, 3);
  EXPECT_FALSE(fs::exists(kDefaultFolder));
}

TEST_F(DefaultSaving, WhatAKilledPserverHadHalfRemovedIsRemoved) {
  fs::create_directory(kDefaultFolder);
  launcher::RemoveUnusedDefaultCheckpoints(fs::path(kDefaultFolder) / "gone");
  EXPECT_FALSE(fs::exists(kDefaultFolder));
}

TEST_F(DefaultSaving, KeepsAContinuedModelAndWeightsThatNoTrainerWrites) {
  ASSERT_EQ(Launch(Trainer({{"--weights", ""}})).status, 0);
  ASSERT_THAT(SavedJobs(), SizeIs(1));
  const Outcome outcome =
      Launch(Trainer({{"--init", ""}}), {{"--init", ""}, {"--continue-from", SavedJobs()[0]}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(Text("log/serverlog.0"), HasSubstr("continuing on new data"));
  EXPECT_THAT(SavedJobs(), SizeIs(2));
}

TEST_F(DefaultSaving, AnInterruptedScriptSavesAndSaysHowToGoOn) {
  Process launch(TableJob({{"--plan", ""}}, kEndless));
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(Text("log/workerlog.0"), "step: 1/"); }));
  launch.Signal(SIGTERM);
  const Outcome outcome = launch.Wait();
  EXPECT_EQ(outcome.status, 128 + SIGTERM);
  ASSERT_THAT(SavedJobs(), SizeIs(1)) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr(SavedJobs()[0].string() + " --resume goes on from step-"));
}

TEST_F(DefaultSaving, OverSshItLiesInTheWorkingFolderOfThePserversHost) {
  fs::create_directory("there");
  ASSERT_TRUE(WriteFile("hosts", absl::StrCat("one trainers=0 dir=", (scratch_ / "there").string(),
                                              "\ntwo pservers=0\n"))
                  .ok());
  const std::string ssh =
      WriteScript("ssh", R"(while [ "$1" != -- ]; do shift; done; exec sh -c "$3")");
  const Outcome outcome = RunBlockmap(TableJob({{"--hosts", "hosts"}, {"--ssh", ssh}}));
  ASSERT_THAT(SavedJobs("there"), SizeIs(1)) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr("' on one"));
  ExpectKept(outcome, SavedJobs("there")[0]);
}

TEST_F(DefaultSaving, TheTasksOfAnEngineShareOneFolder) {
  const auto task = [&](int rank) {
    return Process(TableJob(), {absl::StrCat("SLURM_PROCID=", rank), "SLURM_STEP_NUM_TASKS=2",
                                "SLURM_STEP_ID=0", "SLURM_STEP_NUM_NODES=1"});
  };
  Process second = task(1);
  const Outcome outcome = task(0).Wait();
  EXPECT_EQ(second.Wait().status, 0);
  ASSERT_THAT(SavedJobs(), SizeIs(1)) << outcome.err;
  ExpectKept(outcome, SavedJobs()[0]);
}

TEST_F(DefaultSaving, EachRunOfABatchScriptHasAFolderOfItsOwn) {
  ASSERT_EQ(RunBlockmap(TableJob({{"--sbatch", "job.sh"}, {"--log-dir", "inner"}})).status, 0);
  EXPECT_THAT(SavedJobs(), IsEmpty());
  WriteScript("srun", R"(while [ "${1#--}" != "$1" ]; do shift; done; exec "$@")");
  for (int run = 0; run < 2; ++run) {
    const Outcome outcome = Launch(Script("PATH=$0:$PATH $0/job.sh"), {{"--trainers", "1"}});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }
  EXPECT_THAT(SavedJobs(), SizeIs(2));
}

TEST_F(DefaultSaving, IsRefusedWhereNoFolderThatLastsIsKnown) {
  const FlagValues pods = {
      {"--kubernetes", "k8s"}, {"--image", "i"}, {"--volume", "v:/work"}, {"--log-dir", ""}};
  const FlagValues part = {{"--only", "pserver:1"},
                           {"--pservers", absl::StrJoin(endpoints(), ",")},
                           {"--insecure", kOn},
                           {"--dry-run", kOn}};
  for (const FlagValues& back_end : {pods, part}) {
    for (const char* plan : {"table", ""}) {
      const auto run = [&](FlagValues flags) {
        flags.insert(back_end.begin(), back_end.end());
        flags["--plan"] = plan;
        return RunBlockmap(TableJob(flags));
      };
      const Outcome refused = run({});
      EXPECT_EQ(refused.status, 2);
      EXPECT_THAT(refused.err, AllOf(HasSubstr("would lose"), HasSubstr("or --no-checkpoints")));
      EXPECT_EQ(run({{"--no-checkpoints", kOn}}).status, 0);
      EXPECT_EQ(run({{"--checkpoints", "/work/saves"}}).status, 0);
    }
  }
}

TEST_F(DefaultSaving, ManifestsNeedOurTrainersWeightsToLieOnAVolume) {
  const FlagValues pods = {
      {"--kubernetes", "k8s"}, {"--image", "i"}, {"--volume", "v:/work"}, {"--log-dir", ""}};
  EXPECT_THAT(Launch(Trainer(), pods).err, HasSubstr("would go with their pod"));
  EXPECT_EQ(Launch(Trainer({{"--weights", "/work/weights"}}), pods).status, 0);
}

TEST_F(DefaultSaving, PodsThatMayBeReplacedResumeOnlyTheirOwnJob) {
  const Outcome outcome = Launch({"true"}, {{"--kubernetes", "k8s"},
                                            {"--image", "i"},
                                            {"--volume", "v:/work"},
                                            {"--checkpoints", "/work/saves"},
                                            {"--max-restarts", "1"},
                                            {"--log-dir", ""}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(Text("k8s/manifests.json"),
              AllOf(HasSubstr("--resume-job=$(JOB_UID)"), Not(HasSubstr("\"--resume\""))));
  Plan(1, 1);
  const auto start = [&](const std::string& id) {
    StartPserver(0, {{"--checkpoints", "saves"}, {"--resume-job", id}});
  };
  for (const char* expected : {"starting afresh", "resuming from"}) {
    start("first");
    StartTrainer(0);
    EXPECT_THAT(ExpectAllSucceed().at("pserver 0").err, HasSubstr(expected));
  }
  start("second");
  EXPECT_THAT(WaitFor("pserver 0").err, HasSubstr("add --resume"));
}

TEST_F(DefaultSaving, OfATunersJobsOnlyTheWinnerSaves) {
  const fs::path fixture = FixturePath("sparse_embedding_v2");
  ASSERT_TRUE(
      WriteFile("tune.json",
                absl::StrCat(R"({"pservers": 1, "task_limit": 1, "batch_size": 12, )",
                             R"("command": ["blockmap", "trainer", "--data=ids"], )",
                             R"("program": ")", (fixture / "main.pb").string(),
                             R"(", "startup": ")", (fixture / "startup.pb").string(), "\"}"))
          .ok());
  const Outcome outcome = RunBlockmap({"tune", "tune.json"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(SavedJobs(), SizeIs(1));
}

}  // namespace
}  // namespace blockmap::test
