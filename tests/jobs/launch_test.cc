// `blockmap launch` on this machine.
#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/files.h"
#include "launcher/launch/job_record.h"
#include "tests/support/launched_job.h"

namespace blockmap::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

class Launching : public LaunchedJob {
 protected:
  launcher::JobRecord Record() const { return launcher::ReadJobRecord(logs_ / "job.json").value(); }
  bool ComesToHold(const std::string& file, const std::string& text) const {
    return Eventually([&] { return absl::StrContains(Text(file), text); });
  }
  std::string WeightsOfTrain(const FlagValues& flags) const {
    FlagValues own = flags;
    own["--out"] = scratch_ / "trained";
    EXPECT_EQ(Train(own).status, 0);
    return Text("trained/weights.safetensors");
  }
};

TEST_F(Launching, TrainsToTheBitsOfTrainAndShowsTheFirstTrainersLog) {
  const Outcome outcome = Launch(Trainer({{"--batch-size", ""}}), {{"--params", "batch_size:12"}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(RunFile("weights.safetensors"), WeightsOfTrain({}));
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("trainer 0: step: 10"), Not(HasSubstr("trainer 1")),
                                 Not(HasSubstr("block map: {"))));
  for (const char* log : {"serverlog.0", "serverlog.1", "workerlog.0", "workerlog.1"}) {
    EXPECT_THAT(Text(absl::StrCat("log/", log)), HasSubstr("block map: {"));
  }
  const BlockMap bound = ReadBlockMap(logs_ / "bound_plan").value();
  EXPECT_EQ(bound.fingerprint, ReadBlockMap(run_).value().fingerprint);
  EXPECT_EQ(bound.pservers, Record().pservers);
  EXPECT_NE(bound.pservers, endpoints());
  EXPECT_EQ(RunBlockmap({"verify", logs_ / "bound_plan"}).status, 0);
  EXPECT_FALSE(std::filesystem::exists(logs_ / ".credentials.pem"));
}

TEST_F(Launching, PserversWithoutAPlanGetItFromTrainerZero) {
  Words trainer = Trainer();
  trainer.push_back(run_);
  const Outcome outcome =
      Launch(trainer, {{"--plan", ""}, {"--pservers", "2"}, {"--trainers", "3"}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  ExpectWeightsOfOneProcess();
  EXPECT_THAT(Text("log/serverlog.1"), HasSubstr("for trainer 0 to send the plan"));
}

TEST_F(Launching, GivesPaddlesVariablesAndRemovesThoseThatWouldContradictThem) {
  const char* const show = R"(echo $TRAINING_ROLE $PADDLE_TRAINER_ID/$BLOCKMAP_PSERVER_ID \
      $LOCAL_RANK $PADDLE_TRAINERS_NUM $PADDLE_PSERVERS_IP_PORT_LIST $POD_IP:$PADDLE_PORT \
      $TRAINERS$http_proxy$MINE)";
  const Outcome outcome =
      Process(LaunchWords(Script(show), {{"--pserver-command", show}, {"--env", "MINE=a=b"}}),
              {"TRAINERS=9", "http_proxy=p", "PADDLE_TRAINER_ID=9"})
          .Wait();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const std::string list = absl::StrJoin(Record().pservers, ",");
  EXPECT_EQ(Text("log/workerlog.1"), "TRAINER 1/ 1 2 " + list + " 127.0.0.1:0 a=b\n");
  EXPECT_EQ(Text("log/serverlog.1"),
            "PSERVER /1 1 2 " + list + " " + Record().pservers[1] + " a=b\n");
}

TEST_F(Launching, GivesEachPaddleTrainerItsOwnGpuUnlessTheUserChooses) {
  const Words show = Script("echo $FLAGS_selected_gpus >$0/gpu.$RANK");
  ASSERT_EQ(Process(LaunchWords(show), {"FLAGS_selected_gpus=7"}).Wait().status, 0);
  EXPECT_EQ(Text("gpu.0") + Text("gpu.1"), "0\n1\n");
  ASSERT_EQ(Launch(show, {{"--env", "FLAGS_selected_gpus=3"}}).status, 0);
  EXPECT_EQ(Text("gpu.0") + Text("gpu.1"), "3\n3\n");
}

TEST_F(Launching, GivesTrainersTorchrunsVariablesAlsoAfterARestart) {
  const Words command = Script(R"(
      [ $TORCHELASTIC_RESTART_COUNT = 0 ] && kill -KILL $$
      echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE \
          $PL_TRAINER_DEVICES $PL_TRAINER_NUM_NODES $TORCHELASTIC_RESTART_COUNT $OMP_NUM_THREADS \
          $TORCHELASTIC_USE_AGENT_STORE $MASTER_ADDR:$MASTER_PORT >$0/variables.$RANK)");
  const Outcome outcome =
      Process(LaunchWords(command, {{"--max-restarts", "1"}, {"--env", "MASTER_PORT=7"}}),
              {"RANK=9", "OMP_NUM_THREADS=77", "TORCHELASTIC_USE_AGENT_STORE=True"})
          .Wait();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(Text("variables.1"), "1/2 1/2 0/1 2 1 1 77 127.0.0.1:7\n");
}

TEST_F(Launching, AnyParamsArriveByteForByteAtBothRoles) {
  for (int seed = 0; seed < 3; ++seed) {
    OddParams params = OddParams::Draw(seed, /*is_utf8=*/false);
    const Words recorder = Recorder();
    const Outcome outcome = Launch(recorder, {{"--params", params.text},
                                              {"--pserver-params", "only:pserver"},
                                              {"--pserver-command", recorder[0]}});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(ArgumentsOf("TRAINER.1"), params.words);
    params.words.insert(params.words.end(), {"--only", "pserver"});
    EXPECT_EQ(ArgumentsOf("PSERVER.1"), params.words);
  }
}

TEST_F(Launching, ReturnsTheFailingTrainersStatusAndLeavesNotEvenADaemon) {
  const Outcome outcome = Launch(Script(R"(
      if [ $PADDLE_TRAINER_ID = 0 ]; then
        setsid sh -c 'echo $$ >$0/daemon; exec sleep 1000' $0 &
        exec sleep 1000
      fi
      until [ -s $0/daemon ]; do sleep 0.01; done
      echo no more data; exit 42)"),
                                 {{"--grace", "10ms"}});
  EXPECT_EQ(outcome.status, 42);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("trainer 1 exited with status 42"),
                                 HasSubstr("workerlog.1', which ends:\n  no more data")));
  const pid_t daemon = ProcessIn("daemon");
  EXPECT_TRUE(Eventually([&] { return IsGone(daemon); }));
  EXPECT_THAT(RunBlockmap({"status", logs_}).err, HasSubstr("the job is over: trainer 1 exited"));
}

TEST_F(Launching, EndsPserversThatAreNoLongerNeeded) {
  EXPECT_EQ(Launch({"true"}).status, 0);
  EXPECT_EQ(Launch({"true"}, {{"--plan", ""}, {"--pservers", "1"}, {"--trainers", "1"}}).status, 0);
  EXPECT_EQ(Launch({"true"}, {{"--pserver-command", "sleep 1000"}, {"--grace", "10ms"}}).status, 0);
}

TEST_F(Launching, FailsIfOneTrainerSucceedsWithoutHavingJoined) {
  Words command = Script(R"sh(
      if [ $PADDLE_TRAINER_ID = 1 ]; then exit; fi
      exec "$@")sh");
  for (const std::string& word : Trainer()) command.push_back(word);
  const Outcome outcome = Launch(command, {{"--connect-timeout", "1s"}, {"--grace", "10ms"}});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("within 1 s"));
}

TEST_F(Launching, NamesATrainerThatHasLeftBeforeAllHaveJoined) {
  Process launch(LaunchWords(Script("[ $PADDLE_TRAINER_ID = 1 ] || exec sleep 1000")));
  EXPECT_TRUE(Eventually([&] {
    return absl::StrContains(launch.ErrSoFar(), "trainer 1 has exited with status 0, but not");
  }));
  Words command = Script(R"("$@" && { [ $PADDLE_TRAINER_ID = 1 ] || sleep 1.5; })");
  for (const std::string& word : Trainer()) command.push_back(word);
  const Outcome joined = Launch(command, {{"--log-dir", scratch_ / "other"}});
  EXPECT_EQ(joined.status, 0);
  EXPECT_THAT(joined.err, Not(HasSubstr("has exited")));
}

TEST_F(Launching, SupervisesAndCanBeEndedWhileNobodyReadsItsOutput) {
  Words command = Script(R"(mkfifo $0/unread; echo $$ >$0/inner; exec "$@" 1<>$0/unread 2>&1)");
  command.push_back(BlockmapBinary());
  for (const std::string& word :
       LaunchWords(Script("[ $LOCAL_RANK = 1 ] && exec sleep 1000; seq 100000; sleep 0.3; exit 5"),
                   {{"--grace", "10ms"}})) {
    command.push_back(word);
  }
  Process outer(LaunchWords(command, {{"--trainers", "1"}, {"--log-dir", scratch_ / "outer"}}));
  ASSERT_TRUE(ComesToHold("log/job.json", "trainer 0 exited with status 5"));
  kill(ProcessIn("inner"), SIGTERM);
  EXPECT_EQ(outer.Wait().status, 5);
}

TEST_F(Launching, AShellScriptCanTrapUsr1ThroughEnv) {
  Words command = Script("trap 'echo warned; exit' USR1; echo ready; while :; do sleep 0.01; done");
  command.insert(command.begin(), {"env", "--default-signal=USR1"});
  Process launch(LaunchWords(command, {{"--trainers", "1"}}));
  ASSERT_TRUE(ComesToHold("log/workerlog.0", "ready"));
  launch.Signal(SIGUSR1);
  EXPECT_THAT(launch.Wait().out, HasSubstr("warned"));
}

TEST_F(Launching, ForwardsTheSignalThatItGot) {
  Process launch(LaunchWords(Script(R"(
      trap 'echo interrupted; exit' INT
      echo ready; while :; do sleep 0.01; done)")));
  ASSERT_TRUE(ComesToHold("log/workerlog.1", "ready"));
  EXPECT_THAT(RunBlockmap(LaunchWords({"true"})).err, HasSubstr("another job has its logs in"));
  launch.Signal(SIGINT);
  EXPECT_EQ(launch.Wait().status, 128 + SIGINT);
  EXPECT_THAT(Text("log/workerlog.1"), HasSubstr("interrupted"));
}

TEST_F(Launching, KilledItselfLeavesNoGrandchild) {
  Process launch(LaunchWords(Script("sleep 1000 & echo $! >$0/sleeper.$LOCAL_RANK; wait")));
  const pid_t sleeper = ProcessIn("sleeper.1");
  launch.Signal(SIGKILL);
  EXPECT_TRUE(Eventually([&] { return IsGone(sleeper); }));
}

TEST_F(Launching, StopsOnUsr1AndRestartsAfterAKillToTheSameBits) {
  FlagValues flags = {{"--checkpoints", scratch_ / "saves"}, {"--stop-on-usr1", kOn}};
  Process first(LaunchWords(Trainer({{"--steps", kEndless}, {"--log-every", "1"}}), flags));
  ASSERT_TRUE(ComesToHold("log/workerlog.0", "step: 1/"));
  EXPECT_THAT(RunBlockmap({"status", logs_}).out, HasSubstr("step"));
  first.Signal(SIGUSR1);
  const Outcome stopped = first.Wait();
  EXPECT_EQ(stopped.status, 128 + SIGUSR1);
  const size_t label = stopped.err.find("--resume goes on from step-");
  ASSERT_NE(label, std::string::npos) << stopped.err;
  const std::string last = absl::StrCat(std::stoi(stopped.err.substr(label + 27)) + 30);
  flags["--max-restarts"] = "1";
  const Outcome refused = Launch(Script("kill -KILL $$"), flags);
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.err, AllOf(HasSubstr("add --resume"), Not(HasSubstr("starting"))));

  Words command = Script(R"(
      if [ $PADDLE_TRAINER_ID = 1 ] && mkdir $0/killed; then kill -KILL $$; fi
      exec "$@")");
  for (const std::string& word : Trainer({{"--steps", last}})) command.push_back(word);
  const Outcome resumed = Process(LaunchWords(command, flags), {"SLURM_RESTART_COUNT=1"}).Wait();
  ASSERT_EQ(resumed.status, 0) << resumed.err;
  EXPECT_EQ(Record().end.value().restarts, 1);
  EXPECT_EQ(RunFile("weights.safetensors"), WeightsOfTrain({{"--steps", last}}));
}

TEST_F(Launching, MeasuresPeaksAndEndsAJobPastItsMemory) {
  const Outcome outcome = Launch(Script("head -c 300M /dev/zero | tail -c 300M | sleep 1000"),
                                 {{"--max-memory", "200MiB"}, {"--trainers", "1"}});
  EXPECT_EQ(outcome.status, 1);
  const launcher::JobEnd end = Record().end.value();
  EXPECT_TRUE(end.is_out_of_memory);
  EXPECT_GT(end.peak_bytes.at("trainer 0"), 200 << 20);
  EXPECT_THAT(end.peak_bytes.at("pserver 0"),
              AllOf(::testing::Gt(1 << 20), ::testing::Lt(200 << 20)));
}

TEST_F(Launching, TwoLaunchersServeUntilTheSlowerTrainerEnds) {
  Plan(2, 2, {{"--mode", "async"}});
  const std::string credentials = scratch_ / "job.pem";
  ASSERT_EQ(RunBlockmap({"credentials", credentials}).status, 0);
  const auto part = [&](const std::string& index, const Words& trainer) {
    return LaunchWords(trainer, {{"--pservers", absl::StrJoin(endpoints(), ",")},
                                 {"--only", "pserver:" + index + ",trainer:" + index},
                                 {"--credentials", credentials}});
  };
  const auto trainer = [&](const char* steps) {
    return Trainer({{"--steps", steps}, {"--own-data", kOn}, {"--log-every", "5"}});
  };
  Process slow(part("0", trainer("50")));
  Process quick(part("1", trainer("5")));
  for (Process* launch : {&slow, &quick}) {
    const Outcome outcome = launch->Wait();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
  }
  EXPECT_THAT(Text("log/workerlog.0"), HasSubstr("step: 50/50"));
  EXPECT_THAT(Text("log/workerlog.1"), HasSubstr("step: 5/5"));
  for (const char* log : {"log/serverlog.0", "log/serverlog.1"}) {
    EXPECT_THAT(LastLine(Text(log)), HasSubstr("every trainer has left after 55 steps"));
  }
}

TEST_F(Launching, DryRunPrintsWhatAShellRunsAndWritesNothing) {
  const OddParams params = OddParams::Draw(7, /*is_utf8=*/false);
  const Words recorder = Recorder();
  const Outcome outcome = Launch(
      recorder, {{"--dry-run", kOn}, {"--params", params.text}, {"--pserver-command", "true"}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_FALSE(std::filesystem::exists(logs_));
  ASSERT_TRUE(WriteFile(scratch_ / "commands", outcome.out).ok());
  ASSERT_EQ(Launch({"bash", scratch_ / "commands"}, {{"--trainers", "1"}}).status, 0);
  EXPECT_EQ(ArgumentsOf("TRAINER.1"), params.words);
}

TEST_F(Launching, AValueThatLooksLikeAFlagIsLeftAlone) {
  EXPECT_THAT(
      RunBlockmap({"launch", "--dry-run", "--plan", run_, "--params", "--log_dir:x", "--", "true"})
          .out,
      HasSubstr("true --log_dir x\n"));
}

TEST_F(Launching, RefusesBadInputBeforeItStartsAnything) {
  const std::vector<std::pair<FlagValues, std::string>> faults = {
      {{{"--pservers", "3"}}, "the plan is for 2 pservers, not 3"},
      {{{"--server_num", "3"}}, "the plan is for 2 pservers, not 3"},
      {{{"--workers", "600"}}, "at most 512 processes"},
      {{{"--worker_num", "0"}}, "--trainers: give a whole number"},
      {{{"--max_restart", "3"}}, "has no flag '--max_restart'; the nearest is --max-restarts"},
      {{{"--plan", ""}}, "give --pservers and --trainers"},
      {{{"--trainers", "600"}}, "at most 512 processes"},
      {{{"--trainer_params", "a:0,1"}}, "--trainer-params: '1' is not KEY:VALUE"},
      {{{"--env", "LOCAL_RANK=1"}}, "launch sets LOCAL_RANK itself"},
      {{{"--env", "BLOCKMAP_UNSET"}}, "is not set here"},
      {{{"--resume", kOn}}, "need --checkpoints"},
      {{{"--no-checkpoints", kOn}, {"--checkpoints", "c"}}, "has no use with --no-checkpoints"},
      {{{"--staleness", "1"}}, "--mode async"},
      {{{"--only", "pserver:0"}}, "the same --pservers HOST:PORT"},
      {{{"--time", "1h"}}, "--time needs --sbatch"},
      {{{"--pserver-command", "x"}, {"--checkpoints", "c"}}, "--checkpoints has no use with"}};
  for (const auto& [flags, fault] : faults) {
    const Outcome outcome = Launch({"true"}, flags);
    EXPECT_EQ(outcome.status, 2) << fault;
    EXPECT_THAT(outcome.err, HasSubstr(fault));
  }
  EXPECT_THAT(Launch({}).err, HasSubstr("give the trainers' command after --"));
  EXPECT_THAT(RunBlockmap({"launch", "python", "x.py", "--lr", "1"}).err,
              HasSubstr("write -- before it"));
  EXPECT_FALSE(std::filesystem::exists(logs_));
  std::filesystem::create_directory(logs_);
  ASSERT_TRUE(WriteFile(logs_ / "job.json", "{}").ok());
  EXPECT_THAT(Launch({"true"}).err, HasSubstr("not the record of a job"));
  EXPECT_EQ(Text("log/job.json"), "{}");
}

}  // namespace
}  // namespace blockmap::test
