// A command that is refused changes no file: neither in an empty place, nor where an earlier
// command has left its results.
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/files.h"
#include "tests/support/folder_state.h"
#include "tests/support/launched_job.h"
#include "tests/support/plans.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ContainerEq;
using ::testing::HasSubstr;

struct Refusal {
  Words words;
  std::string cause;
};

class RefusedCommand : public LaunchedJob {
 protected:
  RefusedCommand() { Put("notes", "the user's own"); }

  static void Put(const fs::path& path, const std::string& text) {
    fs::create_directories(fs::absolute(path).parent_path());
    ASSERT_TRUE(WriteFile(path, text).ok());
  }

  static void ExpectSuccess(const Words& words) {
    const Outcome outcome = RunBlockmap(words);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }

  void ExpectNoChange(const std::vector<Refusal>& refusals) const {
    for (const auto& [words, cause] : refusals) {
      SCOPED_TRACE(absl::StrJoin(words, " "));
      const auto before = FolderState(scratch_.path());
      const Outcome outcome = RunBlockmap(words);
      EXPECT_EQ(outcome.status, 2);
      EXPECT_THAT(outcome.err, HasSubstr(cause));
      EXPECT_THAT(FolderState(scratch_.path()), ContainerEq(before));
    }
  }

  static Words Transpile(const FlagValues& flags, const std::string& fixture = "line") {
    return CommandLine({"transpile", FixturePath(fixture) / "main.pb"}, flags,
                       {{"--startup", FixturePath(fixture) / "startup.pb"},
                        {"--pservers", "2"},
                        {"--trainers", "2"}});
  }

  const WorkingFolder here_{scratch_.path()};
  const Listener taken_port_;
};

TEST_F(RefusedCommand, Transpile) {
  ExpectSuccess(Transpile({{"--out", "plan"}, {"--dump-dir", "dumps"}}, "sgd_v1"));
  Put("mine/trainer.pb", "the user's own");
  for (const std::string place : {"", "new/"}) {
    const auto with = [&](FlagValues flags, const std::string& fixture = "line") {
      flags.insert({{"--out", place + "plan"}, {"--dump-dir", place + "dumps"}});
      return Transpile(flags, fixture);
    };
    ExpectNoChange({{with({}, "gan"), "blockmap: "},
                    {with({{"--pserver-memory", "1"}}), "blockmap: "},
                    {with({{"--hashed", "absent"}}), "absent"},
                    {with({{"--out", "mine"}}), "is in the way"},
                    {with({{"--out", "notes"}}), "is not a folder"},
                    {with({{"--out", "notes/plan"}}), "cannot create"},
                    {with({{"--dump-dir", "notes/dumps"}}), "cannot create"}});
  }
}

TEST_F(RefusedCommand, Train) {
  const FlagValues outputs = {{"--out", "old"},
                              {"--trace", "trace.json"},
                              {"--write-profile", "profile.jsonl"},
                              {"--dump-dir", "dumps"}};
  ExpectSuccess(TrainWords(outputs));
  const auto with = [&](FlagValues flags, const FlagValues& usual = {}) {
    flags.insert(usual.begin(), usual.end());
    flags.insert(outputs.begin(), outputs.end());
    return TrainWords(flags);
  };
  for (const FlagValues& place :
       {FlagValues{{"--start-over", kOn}},
        {{"--out", "new/run"}, {"--trace", "new.json"}, {"--dump-dir", "new/dumps"}}}) {
    ExpectNoChange({{with({{"--data", "absent"}}, place), "absent"},
                    {with({{"--init", "notes"}}, place), "notes"},
                    {with({{"--init", ""}, {"--continue-from", "absent"}}, place), "absent"},
                    {with({{"--trace", "notes"}}, place), "other than a trace"},
                    {with({{"--trace", "absent/trace"}}, place), "cannot write"},
                    {with({{"--write-profile", "notes"}}, place), "other than a profile"},
                    {with({{"--write-profile", "absent/profile"}}, place), "cannot write"},
                    {with({{"--credentials", "notes"}}, place), "notes"},
                    {with({{"--pservers", taken_port_.endpoint()}}, place), "in use"}});
  }
  for (const std::string name : {"trainer.pb", "log", "metrics", "checkpoints", "earlier"}) {
    Put(fs::path("with_" + name) / name, "the user's own");
    ExpectNoChange({{with({{"--out", "with_" + name}}), name}});
  }
  ExpectNoChange({{with({}), "holds checkpoints"},
                  {with({{"--resume", kOn}, {"--batch-size", "6"}}), "--batch-size"}});
  std::fstream("old/checkpoints/step-11/pserver_1.safetensors").seekp(-2, std::ios::end) << "!";
  ExpectNoChange(
      {{with({{"--resume", kOn}}), "is whole"},
       {with({{"--out", "new"}, {"--init", ""}, {"--continue-from", "old"}}), "is damaged"}});
}

TEST_F(RefusedCommand, Launch) {
  const FlagValues outputs = {{"--trace", "trace.json"}, {"--write-profile", "profile.jsonl"}};
  FlagValues first = outputs;
  first["--checkpoints"] = "saves";
  ExpectSuccess(LaunchWords(Trainer(), first));
  ExpectSuccess(Transpile({{"--out", "other"}}, "sgd_v1"));
  Put("hosts", "one\n");
  Put("lost", "one dir=/absent\n");
  const std::string ssh =
      WriteScript("ssh", R"(while [ "$1" != -- ]; do shift; done; exec sh -c "$3")");
  const std::string ports = taken_port_.endpoint() + "," + endpoints()[0];
  for (const FlagValues& place : {FlagValues(),
                                  {{"--log-dir", "new/log"}, {"--trace", "new.json"}},
                                  {{"--hosts", "hosts"}, {"--ssh", ssh}}}) {
    const auto with = [&](FlagValues flags, const Words& command = {"true"}) {
      flags.insert(place.begin(), place.end());
      flags.insert(outputs.begin(), outputs.end());
      return LaunchWords(command, flags);
    };
    const auto on_other_model = [&](FlagValues flags) {
      flags.insert({{"--plan", "other"}, {"--init", ""}});
      return with(flags);
    };
    ExpectNoChange({{with({}, {"absent"}), "cannot run 'absent'"},
                    {with({}, {"./notes"}), "cannot run './notes'"},
                    {with({{"--env", "PATH=/absent"}}), "cannot run 'true'"},
                    {with({{"--checkpoints", "saves"}}), "holds checkpoints"},
                    {with({{"--checkpoints", "notes/saves"}}), "notes/saves"},
                    {on_other_model({{"--checkpoints", "saves"}, {"--resume", kOn}}), "model"},
                    {with({{"--init", ""}, {"--continue-from", "saves"}, {"--rename", "out_w=x"}}),
                     "model has no"},
                    {with({{"--init", ""}, {"--continue-from", "absent"}}), "absent"},
                    {with({{"--init", "absent"}}), "absent"},
                    {with({{"--init", data_}}), "'x'"},
                    {with({{"--trace", "notes"}}), "other than a trace"},
                    {with({{"--write-profile", "notes"}}), "other than a profile"},
                    {with({{"--interface", "absent0"}}), "no interface"},
                    {with({{"--pservers", ports}}), "in use"},
                    {with({{"--hosts", "lost"}, {"--ssh", ssh}}), "give the host a dir="}});
  }
  Put("mine/bound_plan/trainer.pb", "the user's own");
  first = outputs;
  first["--log-dir"] = "mine";
  ExpectNoChange({{LaunchWords({"true"}, first), "is in the way"}});
}

TEST_F(RefusedCommand, LaunchUnderAnEngine) {
  const auto before = FolderState(scratch_.path());
  const auto task = [&](int rank) {
    return Process(LaunchWords({"absent"}),
                   {absl::StrCat("OMPI_COMM_WORLD_RANK=", rank), "OMPI_COMM_WORLD_SIZE=2",
                    "OMPI_COMM_WORLD_LOCAL_SIZE=2"});
  };
  Process second = task(1);
  EXPECT_EQ(task(0).Wait().status, 2);
  EXPECT_EQ(second.Wait().status, 2);
  EXPECT_THAT(FolderState(scratch_.path()), ContainerEq(before));
}

TEST_F(RefusedCommand, ScriptsAndManifests) {
  const auto manifests = [&](FlagValues flags) {
    flags.insert({{"--kubernetes", "k8s"}, {"--image", "i"}, {"--log-dir", ""}});
    return LaunchWords({"true"}, flags);
  };
  ExpectSuccess(manifests({}));
  ExpectSuccess(LaunchWords({"true"}, {{"--sbatch", "job.sh"}}));
  Put("a/manifests.json", "the user's own");
  Put("b/secret.json", "the user's own");
  ExpectNoChange(
      {{manifests({{"--volume", "data"}}), "is not CLAIM:/PATH"},
       {manifests({{"--kubernetes", "new"}, {"--checkpoints", "c"}}), "--volume"},
       {manifests({{"--kubernetes", "a"}}), "is not from blockmap"},
       {manifests({{"--kubernetes", "b"}}), "is not from blockmap"},
       {LaunchWords({"true"}, {{"--sbatch", "notes"}}), "is not from blockmap"},
       {LaunchWords({"true", ":"}, {{"--sbatch", "job.sh"}}), "srun would cut"},
       {LaunchWords({"true"}, {{"--sbatch", "new/job.sh"}, {"--time", "x"}}), "--time"}});
}

TEST_F(RefusedCommand, Tune) {
  const auto configure = [&](const std::string& fixture, const std::string& members) {
    Put("job.json",
        absl::StrCat(R"({"pservers": 1, "command": ["echo", "ips: 1"], "run_best": false, )",
                     R"("metric_cfg": {"name": "ips"}, "task_limit": 1, )", members,
                     R"("program": ")", (FixturePath(fixture) / "main.pb").string(),
                     R"(", "startup": ")", (FixturePath(fixture) / "startup.pb").string(), "\"}"));
  };
  configure("line", "");
  ExpectSuccess({"tune", "job.json"});
  configure("sgd_v1", "");
  ExpectNoChange({{{"tune", "job.json"}, "another program"}});
  for (const Words& words : {Words{"tune", "job.json", "--start-over"},
                             Words{"tune", "job.json", "--out", "new/tune"}}) {
    configure("gan", "");
    ExpectNoChange({{words, "transpile: "}});
    configure("line", R"("run_best_stage": {"launch_args": ["--kep=2"]}, )");
    ExpectNoChange({{words, "--kep"}});
    configure("line", R"("best_cfg_dir": "notes/best", )");
    ExpectNoChange({{words, "best_cfg_dir"}});
  }
}

TEST_F(RefusedCommand, OtherCommands) {
  ExpectSuccess({"bench", "--workload=small", "--steps=1", "--trace=trace.json"});
  ExpectSuccess({"inspect", run_, "--html=page.html"});
  ExpectNoChange({{{"bench", "--scale=1000", "--trace=trace.json"}, "--scale"},
                  {{"bench", "--pservers=600", "--trace=new.json"}, "at most 512"},
                  {{"bench", "--workload=small", "--trace=notes"}, "other than a trace"},
                  {{"credentials", "notes"}, "is there already"},
                  {{"credentials", "new/job.pem"}, "cannot write"},
                  {{"inspect", run_, "--html=page.html", "--variable=absent"}, "absent"},
                  {{"inspect", "absent", "--html=new.html"}, "absent"},
                  {{"inspect", run_, "--html", run_ / "block_map.json"}, "is an input"},
                  {{"diff", run_, "absent"}, "absent"},
                  {{"verify", "absent"}, "absent"},
                  {{"export", "absent", "--out=notes"}, "absent"}});
}

}  // namespace
}  // namespace blockmap::test
