// Jobs of real processes that lose some of them or are resized, and go on with the same bits.
#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/exists.h"
#include "base/log.h"
#include "launcher/job/epoch_folder.h"
#include "launcher/job/job_credentials.h"
#include "launcher/launch/job_record.h"
#include "plan/map_json.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/pserver/resize_client.h"
#include "tests/support/launched_job.h"
#include "tests/support/plans.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

// The jobs never end by themselves, so no test races against that. The fixture's result changes if
// recovery forgets anything.
class ChangingJob : public ::testing::Test {
 protected:
  static Words Model(const char* command, const FlagValues& flags) {
    return CommandLine({command, FixturePath("every_state/main.pb")}, flags,
                       {{"--startup", FixturePath("every_state/startup.pb")},
                        {"--min-block-size", "1"},
                        {"--pservers", "2"},
                        {"--trainers", "2"}});
  }
  static FlagValues WithData(FlagValues flags) {
    flags.insert({{"--data", FixturePath("../formats/every_state_feed.safetensors")},
                  {"--batch-size", "5"},
                  {"--shuffle", kOn},
                  {"--steps", kEndless},
                  {"--log-every", "50"}});
    return flags;
  }

  void Transpile(FlagValues flags = {}) const {
    flags.emplace("--out", plan_);
    const Outcome outcome = RunBlockmap(Model("transpile", flags));
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }
  void Train(FlagValues flags) {
    flags.emplace("--out", run_);
    job_.emplace(Model("train", WithData(flags)));
    AwaitSteps();
  }
  void Launch(const FlagValues& flags, const Words& more = {}) {
    Words words = CommandLine({"launch"}, flags,
                              {{"--plan", plan_}, {"--log-dir", logs_}, {"--checkpoints", saved_}});
    std::ranges::copy(CommandLine({"--", BlockmapBinary(), "trainer"}, WithData({})),
                      std::back_inserter(words));
    words.insert(words.end(), more.begin(), more.end());
    folder_ = logs_;
    job_.emplace(words);
    AwaitSteps();
  }

  std::string Said() const { return job_->ErrSoFar(); }
  void Await(const std::string& text) const { ASSERT_TRUE(Logs(*job_, text)) << Said(); }
  std::string TrainersLog() const { return ReadFile(logs_ / "workerlog.0").value_or(""); }
  void AwaitSteps() const {
    const size_t before = TrainersLog().size();
    ASSERT_TRUE(Eventually([&] {
      return TrainersLog().find(": step: ", before) != std::string::npos;
    })) << Said()
        << TrainersLog();
  }

  // By a word of its command or its environment, such as "--index=1".
  pid_t Find(const std::string& word) const { return FindBelow(job_->pid(), word); }
  static pid_t FindBelow(pid_t parent, const std::string& word) {
    for (const pid_t child : ChildrenOf(parent)) {
      for (const char* part : {"/cmdline", "/environ"}) {
        const std::string text = ReadFile(absl::StrCat("/proc/", child, part)).value_or("");
        if (absl::StrContains(text, '\0' + word + '\0')) return child;
      }
      if (const pid_t found = FindBelow(child, word)) return found;
    }
    return 0;
  }
  void Kill(const std::string& word) const {
    const pid_t victim = Find(word);
    ASSERT_NE(victim, 0) << word << "\n" << Said();
    kill(victim, SIGKILL);
  }

  Outcome Resize(const std::string& pservers) const {
    return RunBlockmap({"resize", folder_, "--pservers", pservers});
  }
  void ExpectResize(int count) const {
    const Outcome outcome = Resize(absl::StrCat(count));
    EXPECT_EQ(outcome.status, 0) << outcome.err << Said();
    EXPECT_THAT(outcome.out, HasSubstr(absl::StrCat("The job goes on with ", count, " pserver")));
    EXPECT_EQ(ChildrenOf(job_->pid()).size(), count + 2);
    const Outcome status = RunBlockmap({"status", folder_});
    EXPECT_EQ(status.status, 0) << status.out;
    EXPECT_EQ(std::ranges::count(status.out, '\n'), count);
    AwaitSteps();
  }
  BlockMap LastMap() const {
    // The first steps may be logged before the launcher has heard of the first epoch.
    CHECK(Eventually([&] { return !launcher::EpochFiles(folder_).empty(); }));
    return ParseBlockMap(ReadFile(launcher::EpochFiles(folder_).back()).value()).value();
  }

  // Stops the job, and compares what it has saved with an unbroken run of as many steps.
  void ExpectUnbrokenBits() {
    AwaitSteps();
    job_->Signal(SIGTERM);
    const Outcome outcome = job_->Wait();
    ASSERT_EQ(outcome.status, 128 + SIGTERM) << outcome.err;
    ASSERT_THAT(outcome.err, HasSubstr("--resume goes on from"));
    ExpectSavedBitsAreUnbroken();
    const Outcome logs = RunBlockmap({"inspect", logs_});
    EXPECT_EQ(logs.status, 0) << logs.out << logs.err;
    EXPECT_FALSE(Exists(folder_ / ".resize"));
  }
  void ExpectSavedBitsAreUnbroken() const {
    const std::string steps = absl::StrCat(checkpoint::List(saved_).value().at(0).step);
    const fs::path unbroken = scratch_ / "unbroken";
    const FlagValues flags = {{"--out", unbroken}, {"--pservers", "1"}, {"--steps", steps}};
    ASSERT_EQ(RunBlockmap(Model("train", WithData(flags))).status, 0);
    EXPECT_TRUE(Exported(saved_) == Exported(unbroken / "checkpoints")) << "after step " << steps;
  }
  static std::string Exported(const fs::path& checkpoints) {
    const fs::path file = checkpoints.parent_path() / "all.safetensors";
    EXPECT_EQ(RunBlockmap({"export", checkpoints, "--with-state", "--out", file}).status, 0);
    return ReadFile(file).value();
  }

  ScratchFolder scratch_;
  const fs::path run_ = scratch_ / "run";
  const fs::path logs_ = run_ / "log";
  const fs::path saved_ = run_ / "checkpoints";
  const fs::path plan_ = scratch_ / "plan";
  fs::path folder_ = run_;
  std::optional<Process> job_;
};

TEST_F(ChangingJob, WithReplicasItOutlivesAPserverAndThenTheCoordinator) {
  Train({{"--pservers", "3"}, {"--replicas", "3"}});
  Kill("--index=2");
  Await("pserver 2 was killed by SIGKILL; the job goes on without it");
  Await("pserver 0: pserver 2 was lost; epoch ");
  EXPECT_EQ(RunBlockmap({"status", run_}).err, "blockmap: 1 of 3 pservers did not answer\n");
  Kill("--index=0");
  Await("pserver 1: pserver 0 was lost; epoch ");
  job_->Signal(SIGUSR1);
  Await("pserver 1: saved the checkpoint");
  ExpectUnbrokenBits();
  EXPECT_EQ(launcher::EpochFiles(run_).size(), 3);
  EXPECT_THAT(LastMap().pserver_memory_bytes, ::testing::ElementsAre(0, ::testing::Gt(0), 0));
}

TEST_F(ChangingJob, EachPserverIsKilledAndFilledAgainInTurn) {
  Train({{"--replicas", "2"}, {"--max-restarts", "2"}});
  for (const int index : {0, 1}) {
    Kill(absl::StrCat("--index=", index));
    Await(absl::StrCat("pserver ", index, " is back; epoch "));
  }
  EXPECT_THAT(Said(), Not(HasSubstr("starting the job again")));
  ExpectUnbrokenBits();
}

TEST_F(ChangingJob, LosingEveryCopyOfABlockCostsOneRestartFromTheCheckpoint) {
  Train({{"--pservers", "3"},
         {"--replicas", "2"},
         {"--max-restarts", "1"},
         {"--checkpoint-every", "40"}});
  Await("saved the checkpoint");
  const Block block = LastMap().variables[0].blocks[0];
  const std::vector<pid_t> owners = {Find(absl::StrCat("--index=", block.pserver)),
                                     Find(absl::StrCat("--index=", block.replicas[0]))};
  for (const int signal : {SIGSTOP, SIGKILL}) {
    for (const pid_t owner : owners) kill(owner, signal);
  }
  Await("starting the job again (restart 1 of 1)");
  Await("resuming from");
  ExpectUnbrokenBits();
  EXPECT_TRUE(Exists(run_ / "epochs/earlier/1/1.json"));
}

TEST_F(ChangingJob, EachTrainerIsReplacedAlone) {
  Train({{"--max-restarts", "2"}});
  const pid_t pserver = Find("--index=0");
  for (const int rank : {1, 0}) {
    Kill(absl::StrCat("--rank=", rank));
    Await(absl::StrCat("trainer ", rank, " was replaced; epoch "));
    AwaitSteps();
  }
  EXPECT_EQ(Find("--index=0"), pserver);
  ExpectUnbrokenBits();
}

TEST_F(ChangingJob, ItGrowsAndShrinks) {
  Train({});
  for (const int count : {4, 1, 3}) ExpectResize(count);
  EXPECT_EQ(Resize("3").status, 0);
  EXPECT_EQ(LastMap().pservers.size(), 3);
  ExpectUnbrokenBits();
}

TEST_F(ChangingJob, ADescriptionHasTheSourceAndTheProfileOnlyOnRequest) {
  Train({});
  const JobOptions options = {.credentials = launcher::CredentialsOfRun(run_)};
  for (const bool source : {false, true}) {
    for (const bool profile : {false, true}) {
      const JobDescription job =
          DescribeJob(LastMap().pservers[0], options, {source, profile}).value();
      EXPECT_EQ(job.map.fingerprint, LastMap().fingerprint);
      EXPECT_TRUE(job.keeps_source);
      EXPECT_EQ(!job.source.empty(), source);
      EXPECT_EQ(!job.profile.empty(), profile);
    }
  }
}

TEST_F(ChangingJob, TheSameCountBalancesARoundRobinPlan) {
  Train({{"--policy", "round-robin"}, {"--pservers", "3"}, {"--min-block-size", "8"}});
  const BlockMap before = LastMap();
  EXPECT_THAT(Resize("3").out, HasSubstr("The job goes on with 3 pservers, in epoch "));
  EXPECT_NE(LastMap().fingerprint, before.fingerprint);
  ExpectUnbrokenBits();
}

TEST_F(ChangingJob, AResizeBringsALostPserverBack) {
  Train({{"--replicas", "2"}});
  Kill("--index=0");
  Await("pserver 0 was lost; epoch ");
  ExpectResize(3);
  const Outcome refused = Resize("1");
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.err, HasSubstr("--replicas 2 needs at least as many pservers"));
  ExpectUnbrokenBits();
}

TEST_F(ChangingJob, ARestartKeepsTheNewSize) {
  Train({{"--max-restarts", "2"}, {"--checkpoint-every", "40"}});
  ExpectResize(3);
  Kill("--rank=1");
  Await("trainer 1 was replaced; epoch ");
  Kill("--index=2");
  Await("resuming from");
  AwaitSteps();
  EXPECT_NE(Find("--index=2"), 0);
  EXPECT_EQ(ReadBlockMap(run_)->pservers.size(), 3);
  ExpectUnbrokenBits();
}

TEST_F(ChangingJob, AResizeThatFailsLeavesTheJobAsItWasAndNoSparePserver) {
  Train({});
  fs::create_directory(run_ / "metrics/pserver_3.jsonl");
  const Outcome outcome = Resize("4");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("the new pserver 3 has ended"),
                                 HasSubstr("goes on with 2 pservers")));
  EXPECT_EQ(ChildrenOf(job_->pid()).size(), 4);
  const Words endpoints = LastMap().pservers;
  EXPECT_THAT(Resize(endpoints[1] + "," + endpoints[0]).err, HasSubstr("and must stay there"));
  EXPECT_EQ(launcher::EpochFiles(run_).size(), 1);
  ExpectUnbrokenBits();
}

TEST_F(ChangingJob, AResizeThatDoesNotFitIsRefusedAndChangesNothing) {
  // The plan's estimate fits, but no process can keep two layouts in so little.
  Train({{"--pserver-memory", "1MiB"}});
  const BlockMap before = LastMap();
  const Outcome outcome = Resize("3");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("--pserver-memory leaves"), HasSubstr("goes on with 2 pservers")));
  EXPECT_EQ(ChildrenOf(job_->pid()).size(), 4);
  EXPECT_EQ(launcher::EpochFiles(run_).size(), 1);
  EXPECT_EQ(LastMap().fingerprint, before.fingerprint);
  EXPECT_EQ(ReadBlockMap(run_)->pservers, before.pservers);
  ExpectUnbrokenBits();
}

TEST_F(ChangingJob, LaunchAddsReplicasToAPlanAndFollowsTheJob) {
  Transpile();
  Launch({{"--replicas", "2"}, {"--max-restarts", "2"}});
  EXPECT_EQ(LastMap().replicas, 2);
  ExpectResize(3);
  EXPECT_EQ(launcher::ReadJobRecord(logs_ / "job.json")->pservers, LastMap().pservers);
  Kill("--index=0");
  Await("pserver 0 is back; epoch ");
  Kill("PADDLE_TRAINER_ID=0");
  Await("trainer 0 was replaced; epoch ");
  ExpectUnbrokenBits();
}

TEST_F(ChangingJob, AFolderThatIsNoJobsIsRefusedWithTheRightOne) {
  Transpile();
  Launch({});
  folder_ = run_;
  const Outcome above = Resize("3");
  EXPECT_EQ(above.status, 2);
  EXPECT_THAT(above.err, HasSubstr("give '" + logs_.string() + "', the --log-dir of `launch`"));
  folder_ = scratch_.path();
  EXPECT_THAT(Resize("3").err, HasSubstr("give the --out of `train`, the --log-dir of `launch`"));
}

TEST_F(ChangingJob, ALaunchedJobRestartsWithItsNewPlan) {
  Transpile();
  Launch({{"--max-restarts", "1"}, {"--checkpoint-every", "40"}});
  ExpectResize(3);
  Kill("--index=1");
  Await("resuming from");
  AwaitSteps();
  EXPECT_NE(Find("--index=2"), 0);
  ExpectUnbrokenBits();
}

TEST_F(ChangingJob, ACommandThatNamesThePlanRestartsWithThatPlan) {
  Transpile();
  Launch({{"--max-restarts", "1"}, {"--checkpoint-every", "40"}}, {plan_});
  ExpectResize(1);
  Kill("--index=0");
  Await("a restart goes back to that layout");
  Await("resuming from");
  ExpectUnbrokenBits();
}

TEST_F(ChangingJob, TrainersThatBringTheirOwnPlanRestartWithIt) {
  Transpile();
  Launch({{"--plan", ""},
          {"--pservers", "2"},
          {"--trainers", "2"},
          {"--max-restarts", "1"},
          {"--checkpoint-every", "40"}},
         {plan_});
  ExpectResize(3);
  Kill("--index=0");
  Await("goes back to its first layout");
  Await("resuming from");
  AwaitSteps();
  EXPECT_EQ(Find("--index=2"), 0);
  ExpectUnbrokenBits();
}

TEST_F(ChangingJob, AResizeRefusesCredentialsThatCannotBeRead) {
  Train({});
  const Outcome outcome =
      RunBlockmap({"resize", run_, "--pservers", "3", "--credentials", scratch_ / "none.pem"});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("--credentials: cannot read"));
}

TEST_F(ChangingJob, APserverThatIsStartedByHandJoinsAndLeaves) {
  const launcher::ReservedPorts ports = launcher::ReserveFreePorts(3).value();
  const Words& all = ports.endpoints;
  Transpile({{"--pservers", all[0] + "," + all[1]}});
  const auto pserver = [&](int index, Words words) {
    return CommandLine(std::move(words),
                       {{"--index", absl::StrCat(index)}, {"--checkpoints", saved_}});
  };
  const auto trainer = [&](const char* rank) {
    return CommandLine({"trainer", plan_}, WithData({{"--rank", rank}}));
  };
  Process first(pserver(0, {"pserver", plan_}));
  Process second(pserver(1, {"pserver", plan_}));
  const Process trainer_0(trainer("0"));
  const Process trainer_1(trainer("1"));
  ASSERT_TRUE(Logs(trainer_0, ": step: "));
  EXPECT_THAT(RunBlockmap({"resize", plan_, "--pservers", "3"}).err,
              HasSubstr("start each new one with `blockmap pserver --join`"));

  const std::string list = absl::StrJoin(all, ",");
  Process third(pserver(2, {"pserver", "--join", "--pservers", list}));
  const Outcome grown = RunBlockmap({"resize", all[1], "--pservers", list});
  ASSERT_EQ(grown.status, 0) << grown.err << third.ErrSoFar();
  ASSERT_TRUE(Logs(third, ": step: "));
  ASSERT_EQ(RunBlockmap({"resize", all[2], "--pservers", "1"}).status, 0);
  EXPECT_EQ(second.Wait().status, 0);
  EXPECT_EQ(third.Wait().status, 0);
  first.Signal(SIGTERM);
  EXPECT_THAT(first.Wait().err, HasSubstr("has saved step"));
  ExpectSavedBitsAreUnbroken();
}

// Kubernetes does so.
TEST_F(ChangingJob, APserverThatIsStartedAgainWithItsFirstCommandIsFilled) {
  const launcher::ReservedPorts ports = launcher::ReserveFreePorts(2).value();
  Transpile({{"--pservers", absl::StrJoin(ports.endpoints, ",")}, {"--replicas", "2"}});
  std::array<std::optional<Process>, 2> pservers;
  const auto start = [&](int index) {
    pservers[index].emplace(CommandLine({"pserver", plan_}, {{"--index", absl::StrCat(index)},
                                                             {"--checkpoints", saved_},
                                                             {"--checkpoint-every", "40"},
                                                             {"--resume", kOn},
                                                             {"--join-if-running", kOn}}));
  };
  for (const int index : {0, 1}) start(index);
  const Process trainer_0(CommandLine({"trainer", plan_}, WithData({{"--rank", "0"}})));
  const Process trainer_1(CommandLine({"trainer", plan_}, WithData({{"--rank", "1"}})));
  ASSERT_TRUE(Logs(*pservers[0], "saved the checkpoint"));
  for (const int index : {0, 1}) {
    const Process& other = *pservers[1 - index];
    pservers[index].reset();
    ASSERT_TRUE(Logs(other, absl::StrCat("pserver ", index, " was lost; epoch ")));
    ASSERT_TRUE(Logs(other, "saved the checkpoint"));
    start(index);
    ASSERT_TRUE(Logs(other, absl::StrCat("pserver ", index, " is back; epoch ")))
        << pservers[index]->ErrSoFar() << other.ErrSoFar();
  }
  pservers[0]->Signal(SIGTERM);
  EXPECT_THAT(pservers[0]->Wait().err, HasSubstr("has saved step"));
  ExpectSavedBitsAreUnbroken();
}

TEST_F(ChangingJob, AsyncModeRefusesEachNewFlagByName) {
  Transpile({{"--mode", "async"}});
  const auto expect_refusal = [](const Words& words, const std::string& name) {
    const Outcome outcome = RunBlockmap(words);
    EXPECT_EQ(outcome.status, 2) << name;
    EXPECT_THAT(outcome.err, AllOf(HasSubstr(name), HasSubstr("async")));
  };
  for (const char* flag : {"--join", "--replace-trainers"}) {
    expect_refusal({"pserver", plan_, "--index", "0", flag}, flag);
  }
  expect_refusal({"launch", "--plan", plan_, "--replicas", "2", "--dry-run", "--", "true"},
                 "--replicas");
  Train({{"--mode", "async"}, {"--max-restarts", "1"}});
  expect_refusal({"resize", run_, "--pservers", "3"}, "cannot be resized");
}

TEST_F(ChangingJob, AScriptIsToldOfTheReplicasAndItsPserversOfTheRestarts) {
  const auto commands = [](const char* replicas) {
    return RunBlockmap({"launch", "--pservers", "2", "--trainers", "1", "--replicas", replicas,
                        "--max-restarts", "1", "--dry-run", "--", "true"});
  };
  EXPECT_THAT(commands("2").out,
              AllOf(HasSubstr("BLOCKMAP_REPLICAS=2"), HasSubstr("--replace-trainers")));
  EXPECT_THAT(commands("3").err, HasSubstr("--replicas 3 needs as many pservers"));
}

TEST_F(ChangingJob, ItFailsIfAWrapperHidesTheDeathOfItsLastTrainer) {
  Transpile({{"--trainers", "1"}});
  Words words = {"launch", "--plan",           plan_,    "--log-dir", logs_, "--max-restarts",
                 "1",      "--no-checkpoints", "--",     "sh",        "-c",  R"("$@"; exit 0)",
                 "sh",     BlockmapBinary(),   "trainer"};
  job_.emplace(CommandLine(std::move(words), WithData({})));
  AwaitSteps();
  kill(ChildrenOf(Find("PADDLE_TRAINER_ID=0")).at(0), SIGKILL);
  const Outcome outcome = job_->Wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("the trainers have ended without finishing the job"));
}

TEST_F(ChangingJob, AUsersOwnFilesAmongTheEpochsStay) {
  fs::create_directories(run_ / "epochs");
  ASSERT_EQ(WriteFile(run_ / "epochs/1.json", "{}"), absl::OkStatus());
  const Outcome outcome =
      RunBlockmap(Model("train", WithData({{"--out", run_}, {"--steps", "3"}})));
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr("1.json' is not a block map"));
  EXPECT_EQ(ReadFile(run_ / "epochs/1.json").value(), "{}");
}

TEST_F(ChangingJob, AJobThatIsOverCannotBeResized) {
  ASSERT_EQ(RunBlockmap(Model("train", WithData({{"--out", run_}, {"--steps", "3"}}))).status, 0);
  const Outcome outcome = Resize("3");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("the job may be over"));
}

// Each host is an agent on this machine. Host "t" has the trainers, and "a" to "c" a pserver each.
class JobOnHosts : public ChangingJob {
 protected:
  void LaunchOverSsh(const std::string& replicas) {
    const fs::path ssh = scratch_ / "ssh";
    ASSERT_TRUE(WriteFile(ssh, R"(#!/bin/sh
        while [ "$1" != -- ]; do shift; done
        if [ -e "$0.$2.down" ]; then echo no route to host >&2; exit 255; fi
        echo $$ >"$0.$2"
        exec sh -c "$3")")
                    .ok());
    fs::permissions(ssh, fs::perms::owner_all);
    ASSERT_TRUE(
        WriteFile(scratch_ / "hosts", "a trainers=0\nb trainers=0\nc trainers=0\nt pservers=0\n")
            .ok());
    Transpile({{"--pservers", "3"}, {"--replicas", replicas}});
    Launch({{"--hosts", scratch_ / "hosts"},
            {"--ssh", ssh},
            {"--max-restarts", "5"},
            {"--checkpoint-every", "40"}});
    ASSERT_TRUE(Eventually([&] {
      const auto saved = checkpoint::List(saved_);
      return saved.ok() && !saved->empty();
    })) << Said();
  }
  void KillAgent(const std::string& host) const {
    const pid_t agent = std::stoi(ReadFile(scratch_ / ("ssh." + host)).value());
    kill(agent, SIGKILL);
    ASSERT_TRUE(Eventually([&] { return IsGone(agent); }));
  }
  void LoseForGood(const std::string& host) const {
    ASSERT_TRUE(WriteFile(scratch_ / ("ssh." + host + ".down"), "").ok());
    KillAgent(host);
  }
  void ResizeTo(const std::string& count) const {
    const Outcome outcome = Resize(count);
    ASSERT_EQ(outcome.status, 0) << outcome.err << Said();
  }
  void ExpectRestart() {
    Await("starting the job again");
    Await("resuming from");
    AwaitSteps();
    job_->Signal(SIGTERM);
    ASSERT_EQ(job_->Wait().status, 128 + SIGTERM);
    ExpectSavedBitsAreUnbroken();
  }
};

TEST_F(JobOnHosts, ARestartDoesWithoutAHostThatWasGivenBack) {
  LaunchOverSsh("1");
  ResizeTo("2");
  LoseForGood("c");
  Kill("--index=1");
  ExpectRestart();
}

TEST_F(JobOnHosts, ARestartDoesNotCallALostHostWhosePserverHasMoved) {
  LaunchOverSsh("2");
  LoseForGood("a");
  Await("pserver 0 was lost; epoch ");
  ResizeTo("3");
  KillAgent("t");
  ExpectRestart();
}

TEST_F(JobOnHosts, ANewTrainerFindsAJobThatHasNoneOfItsFirstEndpoints) {
  LaunchOverSsh("2");
  const Words first = LastMap().pservers;
  ResizeTo("2");
  for (const int index : {0, 1}) {
    LoseForGood(index == 0 ? "a" : "b");
    Await(absl::StrCat("pserver ", index, " was lost; epoch "));
    ResizeTo("2");
  }
  ASSERT_THAT(LastMap().pservers, ::testing::Each(Not(::testing::AnyOfArray(first))));
  for (const int rank : {1, 0}) {
    Kill(absl::StrCat("PADDLE_TRAINER_ID=", rank));
    Await(absl::StrCat("trainer ", rank, " was replaced; epoch "));
    AwaitSteps();
  }
  ExpectUnbrokenBits();
}

}  // namespace
}  // namespace blockmap::test
