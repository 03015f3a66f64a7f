#include <gmock/gmock.h>

#include <map>

#include "base/files.h"
#include "launcher/job/engine.h"
#include "launcher/launch/job_record.h"
#include "launcher/launch/params.h"
#include "launcher/manifests/sbatch.h"
#include "launcher/remote/host_file.h"
#include "plan/bind.h"
#include "tests/support/locations.h"
#include "tests/support/plans.h"
#include "tests/support/refusal.h"

namespace blockmap::launcher {
namespace {

using test::Refusal;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using namespace std::chrono_literals;

std::vector<std::string> Words(const char* common, const char* role = "") {
  return ParamWords(OverrideParams(ParseParams(common).value(), ParseParams(role).value()));
}

TEST(Params, AreCutAtTheFirstColonAndAtBareCommas) {
  EXPECT_THAT(Words("ep:10.0.0.1:6174, data:hdfs://n/x,"),
              ElementsAre("--ep", "10.0.0.1:6174", "--data", "hdfs://n/x"));
  EXPECT_THAT(Words(R"(gpus:0\,1,dir:a\b\\,n:1\)"),
              ElementsAre("--gpus", "0,1", "--dir", R"(a\b\)", "--n", R"(1\)"));
  EXPECT_THAT(Words("name: it's ,k:"), ElementsAre("--name", " it's ", "--k", ""));
  EXPECT_THAT(Words("a:1,a:2,--lr:3,-n:4"),
              ElementsAre("--a", "1", "--a", "2", "--lr", "3", "-n", "4"));
}

TEST(Params, OfARoleReplaceInPlaceAndAddAtTheEnd) {
  EXPECT_THAT(Words("a:1,b:2,a:3,c:4", "z:5,--a:6,a:7"),
              ElementsAre("--a", "6", "--a", "7", "--b", "2", "--c", "4", "--z", "5"));
}

TEST(Params, WithoutAKeyAreRefused) {
  EXPECT_THAT(Refusal(ParseParams("gpus:0,1")), HasSubstr(R"(a comma within a value as \,)"));
  EXPECT_THAT(Refusal(ParseParams("ep:10.0.0.1:1,10.0.0.2:1")), HasSubstr("'10.0.0.2:1' is not"));
  EXPECT_THAT(Refusal(ParseParams("lr=0.1")), HasSubstr("a colon in place of ="));
  for (const char* text : {":1", "--:1", "---a:1", "a b:1"}) {
    EXPECT_THAT(Refusal(ParseParams(text)), HasSubstr("is not KEY:VALUE"));
  }
}

TEST(HostFile, ReadsTheSameHoweverItWasSaved) {
  const std::vector<HostEntry> expected = {
      {.destination = "ps1", .request = {2, 0}},
      {.destination = "al@gpu1", .port = 22, .request = {.trainers = 4}, .folder = "./my work"}};
  for (const char* text :
       {"ps1 pservers=2 trainers=0\nal@gpu1 port=22 trainers=4 dir='./my work'\n",
        "\uFEFF# hosts\r\n\r\n ps1\tPservers=2 trainers=0 # CPU\r\n"
        "al@gpu1\u00A0port=22 workers=4 max_slots=8 dir=\"~/my work\""}) {
    EXPECT_EQ(ParseHostFile(text).value(), expected);
  }
}

TEST(HostFile, TakesThoseOfMpiAndDeepSpeed) {
  const std::vector<HostEntry> expected = {{.destination = "al@a", .request = {.slots = 3}},
                                           {.destination = "b", .request = {.slots = 1}}};
  for (const char* text :
       {"al@a slots=3\nb slots=1", "a slots = 3 username=al\nb cpu=1",
        "a:3 user=al binding=rr\nb:1", "al@a:2\nb:1\nal@a:1", "al@a\nb\nal@a\nal@A\n"}) {
    EXPECT_EQ(ParseHostFile(text).value(), expected) << text;
  }
  EXPECT_EQ(ParseHostFile("fe80::1").value()[0].destination, "fe80::1");
}

TEST(Shares, FillSlotsInOrderAndNeverPastThem) {
  const std::vector<ShareRequest> requests = {{.slots = 1}, {.slots = 8}, {.trainers = 1}};
  EXPECT_THAT(ShareOut(requests, 1, 4).value(),
              ElementsAre(Share{{0}, {0}}, Share{{}, {1, 2}}, Share{{}, {3}}));
  EXPECT_THAT(Refusal(ShareOut(requests, 1, 11)), HasSubstr("10 trainers, but the job has 11"));
}

TEST(HostFile, NamesTheLineAtFault) {
  const std::map<std::string, std::string> faults = {
      {"# none\n", "lists no host"},           {"a\nb:2222", "line 2: 'b:2222' could give a port"},
      {"-oProxyCommand=x", "is no host"},      {"a,b", "is no host"},
      {"a:22", "port=22 or slots=22"},         {"a\nA dir=x", "line 2: a is listed already"},
      {"a trainer=1", "no setting 'trainer'"}, {"a port=0", "from 1 to 65535"},
      {"a slots=1 trainers=2", "given twice"}, {"a dir='x", "a quote is not closed"},
      {std::string("a\0\n\0", 4), "UTF-16"}};
  for (const auto& [text, fault] : faults)
    EXPECT_THAT(Refusal(ParseHostFile(text)), HasSubstr(fault));
}

TEST(Shares, PutPserversFirstAndKeepWishes) {
  EXPECT_THAT(ShareOut(std::vector<ShareRequest>(3), 1, 2).value(),
              ElementsAre(Share{{0}, {}}, Share{{}, {0}}, Share{{}, {1}}));
  const std::vector<ShareRequest> requests = {{.trainers = 0}, {.pservers = 0}, {.pservers = 1}};
  EXPECT_THAT(ShareOut(requests, 3, 3).value(),
              ElementsAre(Share{{0, 1}, {}}, Share{{}, {0}}, Share{{2}, {1, 2}}));
  EXPECT_THAT(Refusal(ShareOut(std::vector<ShareRequest>{{1, 1}}, 2, 1)),
              HasSubstr("places 1 pserver, but the job has 2"));
  EXPECT_EQ(ParseShare("worker:1-2, pserver:0", 1, 3).value(), (Share{{0}, {1, 2}}));
  EXPECT_THAT(Refusal(ParseShare("trainer:3", 1, 3)), HasSubstr("none has index 3"));
}

std::optional<EngineTask> TaskWith(const std::map<std::string, std::string>& variables,
                                   const std::vector<std::string>& daemon = {}) {
  const auto environment = [&](const char* name) {
    return variables.contains(name) ? variables.at(name).c_str() : nullptr;
  };
  return FindEngineTask(environment, [&] { return CommandLines{{"sh"}, daemon}; });
}

TEST(Engine, OpenMpiFiveBindsByDefaultUnlessTheUserHasChosen) {
  std::map<std::string, std::string> variables = {
      {"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "2"}, {"PRTE_LAUNCHED", "1"}};
  EXPECT_TRUE(TaskWith(variables, {"prterun", "-n", "2"}).value().is_bound_by_default);
  EXPECT_FALSE(TaskWith(variables, {"prterun", "--bind-to", "core"}).value().is_bound_by_default);
  variables["PRTE_MCA_hwloc_default_binding_policy"] = "core";
  EXPECT_FALSE(TaskWith(variables).value().is_bound_by_default);
}

TEST(Engine, MpichsJobsAreToldApartByTheirProxysArguments) {
  std::map<std::string, std::string> variables = {
      {"PMI_RANK", "1"},     {"PMI_SIZE", "4"},      {"MPI_LOCALNRANKS", "4"},
      {"SLURM_PROCID", "0"}, {"SLURM_STEP_ID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}};
  const EngineTask task = TaskWith(variables, {"proxy", "--control-port", "a:1"}).value();
  EXPECT_EQ(std::tuple(task.rank, task.tasks, task.is_on_one_machine), std::tuple(1, 4, true));
  EXPECT_NE(TaskWith(variables, {"proxy", "--control-port", "a:2"}).value().job, task.job);
  variables.erase("MPI_LOCALNRANKS");
  EXPECT_EQ(TaskWith(variables).value().tasks, 1);
}

TEST(Engine, IsAStepOfSlurmOrARankOfMpiButNoBatchScript) {
  std::map<std::string, std::string> variables = {{"SLURM_PROCID", "1"}, {"SLURM_NTASKS", "4"}};
  EXPECT_EQ(TaskWith(variables), std::nullopt);
  variables.insert({{"SLURM_STEP_NUM_TASKS", "3"}, {"SLURM_STEP_ID", "0"}});
  const EngineTask step = TaskWith(variables).value();
  EXPECT_EQ(std::pair(step.rank, step.tasks), std::pair(1, 3));
  variables["SLURM_RESTART_COUNT"] = "1";
  EXPECT_NE(TaskWith(variables).value().job, step.job);
  variables.insert({{"OMPI_COMM_WORLD_RANK", "5"}, {"OMPI_COMM_WORLD_SIZE", "6"}});
  EXPECT_EQ(TaskWith(variables).value().rank, 5);
}

TEST(TimeLimit, TakesOurFormAndSlurmsLongOne) {
  EXPECT_EQ(ParseTimeLimit("1h30m").value(), 90min);
  EXPECT_EQ(ParseTimeLimit("01:30:00").value(), 90min);
  EXPECT_EQ(ParseTimeLimit("10-02:00:09").value(), 242h + 9s);
  for (const char* text : {"90", "1:30", "2-8h", "-1:00:00", "0s", "999-00:00:00"}) {
    EXPECT_THAT(Refusal(ParseTimeLimit(text)), HasSubstr("write it as")) << text;
  }
}

TEST(BindPlan, GivesThePlanThatTranspilingForThoseAddressesGives) {
  for (const Target target : {Target::kNative, Target::kFluid18}) {
    for (const char* fixture : {"sgd_v1", "table_looked_up_twice", "dense_distributed_table"}) {
      const ProgramPair programs = test::FixturePrograms(fixture);
      TranspileOptions options = test::SmallBlocks(2);
      options.target = target;
      absl::StatusOr<Plan> bound = test::VerifiedPlan(programs, options);
      if (target == Target::kFluid18 && fixture != std::string("sgd_v1") && !bound.ok()) continue;
      // The first becomes the second's old address, which must not be moved again.
      options.pservers = "127.0.0.1:6171,[::1]:9";
      if (target == Target::kNative) options.trainers = 5;
      const Plan fresh = test::VerifiedPlan(programs, options).value();
      ASSERT_TRUE(BindPlan(bound.value(), fresh.map.pservers, options.trainers).ok());
      EXPECT_TRUE(bound->map == fresh.map) << fixture;
      EXPECT_TRUE(test::AllBytes(*bound) == test::AllBytes(fresh)) << fixture;
    }
  }
}

TEST(JobRecord, OfVersionOneOpensAndIsWrittenTheSame) {
  const std::filesystem::path sample = test::SourcePath("tests/fixtures/formats/job_v1.json");
  const JobRecord record = ReadJobRecord(sample).value();
  EXPECT_THAT(record.pservers, ElementsAre("127.0.0.1:40763"));
  EXPECT_EQ(record.end.value().exit_status, 137);
  const test::ScratchFolder scratch;
  ASSERT_TRUE(WriteJobRecord(record, scratch / "copy").ok());
  EXPECT_EQ(ReadFile(scratch / "copy").value(), ReadFile(sample).value());
  ASSERT_TRUE(WriteFile(scratch / "copy", R"({"format":"blockmap-job","format_version":2})").ok());
  EXPECT_THAT(Refusal(ReadJobRecord(scratch / "copy")), HasSubstr("a newer blockmap"));
}

}  // namespace
}  // namespace blockmap::launcher
