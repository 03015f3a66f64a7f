// The back ends of `launch`, with stand-ins for ssh and the engines. tests/clusters has the real
// ones.
#include <csignal>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/event.h"
#include "base/files.h"
#include "tests/support/launched_job.h"

namespace blockmap::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

class BackEnd : public LaunchedJob {
 protected:
  // The stand-in runs its last word here, and notes the agent's id under the host's name.
  FlagValues OverSsh(FlagValues flags = {}) const {
    EXPECT_TRUE(WriteFile(scratch_ / "hosts", "one trainers=0\ntwo pservers=0\n").ok());
    flags["--hosts"] = scratch_ / "hosts";
    flags["--ssh"] = WriteScript("ssh", R"sh(
        while [ "$1" != -- ]; do shift; done
        echo Welcome to "$2"
        exec 3<&0
        sh -c "$3" <&3 &
        echo $! >"$(dirname "$0")/agent.$2"
        wait)sh");
    return flags;
  }

  std::vector<Outcome> UnderMpi(int tasks, const Words& words) const {
    std::vector<std::unique_ptr<Process>> ranks(tasks);
    for (int rank = 0; rank < tasks; ++rank) {
      ranks[rank] = std::make_unique<Process>(
          words, Variables{absl::StrCat("OMPI_COMM_WORLD_RANK=", rank),
                           absl::StrCat("OMPI_COMM_WORLD_SIZE=", tasks),
                           absl::StrCat("OMPI_COMM_WORLD_LOCAL_SIZE=", tasks)});
    }
    std::vector<Outcome> outcomes(tasks);
    for (int rank = 0; rank < tasks; ++rank) outcomes[rank] = ranks[rank]->Wait();
    return outcomes;
  }

  std::string BatchScript(FlagValues flags, const Words& command = {"true"}) const {
    flags["--sbatch"] = scratch_ / "job.sh";
    const Outcome outcome = Launch(command, flags);
    return outcome.status == 0 ? Text("job.sh") : outcome.err;
  }

  Outcome WriteManifests(FlagValues flags) const {
    flags.insert({{"--kubernetes", scratch_ / "k8s"}, {"--image", "i"}, {"--log-dir", ""}});
    return Launch({"train"}, flags);
  }
};

TEST_F(BackEnd, SshTrainsWithAPlanAndCredentialsThatTravelledAndAreThenRemoved) {
  Words command = Script(R"(echo "$BLOCKMAP_PLAN" >$0/plan; exec "$@")");
  for (const std::string& word : Trainer()) command.push_back(word);
  const Outcome outcome = Launch(command, OverSsh());
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  ExpectWeightsOfOneProcess();
  EXPECT_THAT(Text("log/serverlog.1"), HasSubstr("every trainer has left"));
  const std::filesystem::path copy = Text("plan");
  EXPECT_NE(copy.parent_path(), logs_);
  EXPECT_FALSE(std::filesystem::exists(copy.parent_path()));
}

TEST_F(BackEnd, AgentsForwardEventsBeforeTheNewsOfAnExit) {
  const std::string pserver = EncodeEvent({Event::Kind::kWarning, "pserver 1", "from afar"});
  const std::string victim = EncodeEvent({Event::Kind::kFailed, "trainer 0", "why", "trainer 1"});
  ASSERT_TRUE(WriteFile(scratch_ / "PSERVER.1", pserver).ok());
  ASSERT_TRUE(WriteFile(scratch_ / "TRAINER.0", victim).ok());
  const std::string script = WriteScript("process", R"sh(
      cd "$(dirname "$0")"
      bash -c 'cat $0 >&${BLOCKMAP_EVENTS%%:*}' $TRAINING_ROLE.$PADDLE_TRAINER_ID$BLOCKMAP_PSERVER_ID
      case $PADDLE_TRAINER_ID in
        0) echo $$ >pid; exit 4;;
        1) until [ -s pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.01; done; exit 3;;
      esac)sh");
  const Outcome outcome =
      Launch({script}, OverSsh({{"--pserver-command", script}, {"--grace", "1m"}}));
  EXPECT_EQ(outcome.status, 3);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("Z pserver 1: warning: from afar\n"),
                                 HasSubstr("trainer 1 exited with status 3")));
}

TEST_F(BackEnd, SshAndMpiPassAnyParams) {
  const OddParams params = OddParams::Draw(3, /*is_utf8=*/false);
  ASSERT_EQ(Launch(Recorder(), OverSsh({{"--params", params.text}})).status, 0);
  EXPECT_EQ(ArgumentsOf("TRAINER.1"), params.words);
  const OddParams others = OddParams::Draw(4, /*is_utf8=*/false);
  ASSERT_EQ(UnderMpi(2, LaunchWords(Recorder(), {{"--params", others.text}}))[1].status, 0);
  EXPECT_EQ(ArgumentsOf("TRAINER.1"), others.words);
}

TEST_F(BackEnd, ALostHostIsCalledAgain) {
  Words command = Script(R"(
      if [ $PADDLE_TRAINER_ID = 1 ] && mkdir $0/first; then echo $$ >$0/stuck; exec sleep 1000; fi
      exec "$@")");
  for (const std::string& word : Trainer()) command.push_back(word);
  Process launch(LaunchWords(command, OverSsh({{"--max-restarts", "1"}})));
  const pid_t stuck = ProcessIn("stuck");
  kill(ProcessIn("agent.two"), SIGTERM);
  const Outcome outcome = launch.Wait();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("was lost"), HasSubstr("(restart 1 of 1)")));
  EXPECT_TRUE(IsGone(stuck));
  ExpectWeightsOfOneProcess();
}

TEST_F(BackEnd, ARestartFindsNoDaemonOfTheStartBefore) {
  for (FlagValues flags : {FlagValues(), OverSsh()}) {
    std::filesystem::remove(scratch_ / "daemon");
    flags.insert({{"--max-restarts", "1"}, {"--trainers", "1"}});
    const Outcome outcome = Launch(Script(R"sh(
        if [ -s $0/daemon ]; then ! grep -qs BLOCKMAP /proc/$(cat $0/daemon)/environ; exit; fi
        setsid sh -c 'echo $$ >$0/daemon; exec sleep 1000' $0 &
        until [ -s $0/daemon ]; do sleep 0.01; done
        kill -KILL $$)sh"),
                                   flags);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr("(restart 1 of 1)"));
  }
}

TEST_F(BackEnd, AStopOverSshFailsWithoutANewCheckpoint) {
  Process launch(LaunchWords(
      Script("echo $$ >$0/trainer; exec sleep 1000"),
      OverSsh(
          {{"--checkpoints", scratch_ / "saves"}, {"--stop-on-usr1", kOn}, {"--trainers", "1"}})));
  ProcessIn("trainer");
  launch.Signal(SIGUSR1);
  const Outcome outcome = launch.Wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("has no new checkpoint"));
}

TEST_F(BackEnd, ASignalBeforeTheJobHasStartedLeavesNoKey) {
  const auto keys = [&] {
    std::error_code absent;
    return std::ranges::count_if(
        std::filesystem::directory_iterator(logs_, absent),
        [](const auto& file) { return file.path().extension() == ".pem"; });
  };
  const auto interrupt = [&](Process launch) {
    ASSERT_TRUE(Eventually([&] { return keys() > 0 || !Text("ssh_has_started").empty(); }));
    launch.Signal(SIGTERM);
    const Outcome outcome = launch.Wait();
    EXPECT_EQ(outcome.status, 128 + SIGTERM);
    EXPECT_THAT(outcome.err, HasSubstr("the job was ended by SIGTERM"));
    EXPECT_EQ(keys(), 0);
  };
  interrupt(Process(LaunchWords({"true"}), {"OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE=2",
                                            "OMPI_COMM_WORLD_LOCAL_SIZE=2"}));
  FlagValues flags = OverSsh();
  flags["--ssh"] = WriteScript("ssh", R"(echo >"$0"_has_started; exec sleep 1000)");
  interrupt(Process(LaunchWords({"true"}, flags)));
  EXPECT_THAT(Text("log/job.json"), HasSubstr("the job was ended by SIGTERM"));
}

TEST_F(BackEnd, SshsOwnErrorIsPassedOn) {
  FlagValues flags = OverSsh();
  flags["--ssh"] = WriteScript("ssh", "echo Permission denied >&2; exit 255");
  const Outcome outcome = Launch({"true"}, flags);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("cannot start blockmap on one: Permission denied"));
}

TEST_F(BackEnd, AllTasksOfAnEngineExitWithTheJobsStatusAndOneSaysWhy) {
  for (const Outcome& task : UnderMpi(4, LaunchWords(Trainer())))
    EXPECT_EQ(task.status, 0) << task.err;
  ExpectWeightsOfOneProcess();
  const auto failed = UnderMpi(3, LaunchWords(Script("exit 9"), {{"--grace", "10ms"}}));
  for (const Outcome& task : failed) EXPECT_EQ(task.status, 9);
  EXPECT_THAT(failed[0].err, HasSubstr("exited with status 9"));
  EXPECT_EQ(failed[1].err, "");
  const auto refused = UnderMpi(5, LaunchWords({"true"}));
  EXPECT_EQ(refused[4].status, 2);
  EXPECT_THAT(refused[0].err, HasSubstr("there are 5 tasks for 2 pservers and 2 trainers"));
}

TEST_F(BackEnd, TheBatchScriptHasAComponentForEachRoleOnlyIfTheyDiffer) {
  EXPECT_THAT(BatchScript({}), AllOf(HasSubstr("--ntasks=4\n"), Not(HasSubstr("hetjob"))));
  EXPECT_THAT(BatchScript({{"--pserver-resources", "partition:cpu,cpus:2"},
                           {"--trainer-resources", "gpus:1,memory:1GiB"},
                           {"--time", "1-00:00:01"}}),
              AllOf(HasSubstr("--time=24:01:00"), HasSubstr(R"(#SBATCH --ntasks=2
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=65M
#SBATCH --partition=cpu
#SBATCH hetjob
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=1024M
#SBATCH --gpus-per-task=1
)")));
  EXPECT_THAT(BatchScript({{"--trainer-resources", "partition:a\nrm x"}}),
              HasSubstr("cannot stand"));
  EXPECT_THAT(BatchScript({{"--trainer-resources", "gpu:1"}}), HasSubstr("there are only cpus"));
  EXPECT_THAT(BatchScript({{"--checkpoints", "c"}, {"--time", "3m"}}), HasSubstr("more than 3m"));
  ASSERT_TRUE(WriteFile(scratch_ / "job.sh", "mine").ok());
  EXPECT_THAT(BatchScript({}), HasSubstr("is not from blockmap"));
  EXPECT_EQ(Text("job.sh"), "mine");
}

TEST_F(BackEnd, TheBatchScriptLeavesOutASwitchThatIsOff) {
  EXPECT_THAT(BatchScript({{"--insecure=false", kOn}, {"--resume=false", kOn}}),
              AllOf(HasSubstr("srun"), Not(HasSubstr("--insecure")), Not(HasSubstr("--resume"))));
  EXPECT_THAT(BatchScript({{"--insecure=true", kOn}}), HasSubstr("--insecure \\\n"));
}

TEST_F(BackEnd, ManifestsNeedCheckpointsAndProfilesToLieOnAVolume) {
  for (const auto& [folder, status] : {std::pair("/work", 0),
                                       {"/work/a/../saves/", 0},
                                       {"/workshop", 2},
                                       {"/work/../saves", 2},
                                       {"work/saves", 2}}) {
    EXPECT_EQ(WriteManifests({{"--checkpoints", folder}, {"--volume", "v:/work/"}}).status, status)
        << folder;
    EXPECT_EQ(WriteManifests({{"--write-profile", folder}, {"--volume", "v:/work/"}}).status,
              status)
        << folder;
  }
}

// With an fsGroup, the kubelet would change the group and the mode of every file on the volume.
TEST_F(BackEnd, ManifestsLetPodsReadTheCredentialsAndLeaveVolumesAsTheyAre) {
  ASSERT_EQ(WriteManifests({{"--volume", "v:/work"}}).status, 0);
  EXPECT_THAT(Text("k8s/manifests.json"), Not(HasSubstr("fsGroup")));
  const nlohmann::json jobs = nlohmann::json::parse(Text("k8s/manifests.json")).at("items");
  for (const int item : {1, 2}) {
    const nlohmann::json pod = jobs[item]["spec"]["template"]["spec"];
    EXPECT_EQ(pod.at("securityContext").dump(), R"({"supplementalGroups":[0]})");
    EXPECT_EQ(pod.at("volumes")[0].at("secret").at("defaultMode"), 0440);
  }
}

TEST_F(BackEnd, PodsAreRestrictedComeBackTogetherAndAreNotRetriedOnceRefused) {
  ASSERT_EQ(WriteManifests({{"--max-restarts", "1"}}).status, 0);
  const nlohmann::json jobs = nlohmann::json::parse(Text("k8s/manifests.json")).at("items");
  for (const int item : {1, 2}) {
    const nlohmann::json& job = jobs[item].at("spec");
    EXPECT_EQ(job.at("backoffLimitPerIndex"), job.at("backoffLimit"));
    EXPECT_EQ(job.at("podFailurePolicy").at("rules")[0].at("onExitCodes").at("values")[0], 2);
    const nlohmann::json& pod = job.at("template").at("spec");
    EXPECT_EQ(pod.at("containers")[0].at("securityContext").at("runAsNonRoot"), true);
    EXPECT_EQ(pod.at("volumes").back().contains("emptyDir"), item == 2);
  }
  ASSERT_EQ(WriteManifests({{"--allow-root", kOn}}).status, 0);
  EXPECT_THAT(Text("k8s/manifests.json"), Not(HasSubstr("runAsNonRoot")));
}

TEST_F(BackEnd, TheBatchScriptsStepDoesNotLearnOfGpusByTask) {
  BatchScript({{"--trainer-resources", "gpus:1"}});
  WriteScript("srun", "env");
  const Words script = {"env",
                        absl::StrCat("PATH=", scratch_.path().string(), ":/usr/bin:/bin"),
                        "SLURM_TRES_BIND=per_task",
                        "SLURM_TRES_PER_TASK_HET_GROUP_1=per_task",
                        "SLURM_GPUS_PER_TASK=per_task",
                        scratch_ / "job.sh"};
  const Outcome outcome = Launch(script, {{"--trainers", "1"}});
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("PATH="), Not(HasSubstr("=per_task"))));
}

TEST_F(BackEnd, TheBatchScriptPassesAnyParamsAndRequeuesOnlyAfterASave) {
  const OddParams params = OddParams::Draw(5, /*is_utf8=*/false);
  const std::string path = absl::StrCat("PATH=", scratch_.path().string(), ":/usr/bin:/bin");
  WriteScript("scontrol", R"sh(echo "$@" >"$(dirname "$0")/requests")sh");
  const auto run = [&](const std::string& srun, const Words& command) {
    WriteScript("srun", srun);
    BatchScript({{"--params", params.text},
                 {"--checkpoints", scratch_ / "saves"},
                 {"--log-dir", scratch_ / "inner"},
                 {"--grace", "10ms"}},
                command);
    const Words script = {"env", path, "SLURM_JOB_ID=77", scratch_ / "job.sh"};
    return Launch(script, {{"--trainers", "1"}, {"--grace", "10ms"}}).status;
  };
  const std::string one_task = R"(while [ "${1#--}" != "$1" ]; do shift; done; exec "$@")";
  EXPECT_EQ(run(one_task, Recorder()), 0);
  EXPECT_EQ(ArgumentsOf("TRAINER.1"), params.words);
  EXPECT_EQ(run(one_task, Script("exit 138")), 1);
  EXPECT_EQ(Text("requests"), "");
  run("exit 138", {"true"});
  EXPECT_EQ(Text("requests"), "requeue 77\n");
}

TEST_F(BackEnd, ManifestsKeepParamsFromExpansionAndSecretsApart) {
  const OddParams params = OddParams::Draw(6, /*is_utf8=*/true);
  ASSERT_EQ(WriteManifests({{"--params", params.text}, {"--env", "PATH"}}).status, 0);
  const nlohmann::json jobs = nlohmann::json::parse(Text("k8s/manifests.json")).at("items");
  const auto container = [&](int item) {
    return jobs[item]["spec"]["template"]["spec"]["containers"][0];
  };
  EXPECT_EQ(container(1)["resources"]["requests"]["memory"], "129Mi");
  Words expected = {"train"};
  for (const std::string& word : params.words) {
    expected.push_back(absl::StrReplaceAll(word, {{"$", "$$"}}));
  }
  EXPECT_EQ(container(2)["command"].get<Words>(), expected);
  EXPECT_THAT(Text("k8s/manifests.json"), Not(HasSubstr(std::getenv("PATH"))));
  EXPECT_THAT(Text("k8s/secret.json"), AllOf(HasSubstr("credentials.pem"), HasSubstr("PATH")));
  EXPECT_EQ(std::filesystem::status(scratch_ / "k8s/secret.json").permissions(),
            std::filesystem::perms{0600});

  EXPECT_THAT(WriteManifests({{"--params", "a:\xff"}}).err, HasSubstr("only UTF-8"));
  EXPECT_THAT(WriteManifests({{"--name", "My Job"}}).err, HasSubstr("will not do"));
  EXPECT_THAT(WriteManifests({{"--checkpoints", "c"}}).err, HasSubstr("--volume CLAIM:/PATH"));
  EXPECT_THAT(WriteManifests({{"--volume", "data"}}).err, HasSubstr("is not CLAIM:/PATH"));
}

}  // namespace
}  // namespace blockmap::test
