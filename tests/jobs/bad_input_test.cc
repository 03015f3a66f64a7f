// Whoever causes an error hears of it, and a job that is running goes on.

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "tests/support/line_job.h"
#include "tests/support/plans.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

class BadJobInput : public LineJob {
 protected:
  void ExpectRefusedAtOnce(const std::vector<std::string>& words, const std::string& pattern) {
    const Outcome outcome = RunBlockmap(words);
    EXPECT_EQ(outcome.status, 2) << outcome.err;
    EXPECT_THAT(outcome.err, ContainsRegex(pattern));
    EXPECT_FALSE(fs::exists(run_)) << pattern;
  }

  // Beside a job of two pservers and two trainers that has yet to start its trainers.
  Outcome RunStrayTrainer(const fs::path& plan, const FlagValues& flags) const {
    return RunBlockmap(CommandLine(
        {"trainer", plan}, flags,
        {{"--rank", "0"}, {"--data", data_}, {"--init", init_}, {"--batch-size", "12"}}));
  }
};

TEST_F(BadJobInput, AFeedThatDoesNotFitIsRefusedBeforeAnythingStarts) {
  const std::vector<TensorBytes> good = FeedTensors(std::span(samples_).first(26));
  const fs::path path = scratch_ / "bad.safetensors";
  const auto refuse = [&](const std::vector<TensorBytes>& tensors, const std::string& pattern) {
    WriteTensors(path, tensors);
    for (const char* flag : {"--data", "--eval-data"}) {
      ExpectRefusedAtOnce(TrainWords({{flag, path}}), pattern);
    }
  };
  TensorBytes wide = good[0];
  wide.shape = {13, 26};
  TensorBytes whole_numbers = good[1];
  whole_numbers.dtype = proto::VarType::INT32;
  refuse({good[0]}, "bad.safetensors.*'y'");
  refuse({wide, good[1]}, "'x'.*13, 26");
  refuse({good[0], whole_numbers}, "'y'.*int32");
  refuse({good[0], FeedTensors(samples_)[1]}, "121");

  ASSERT_EQ(WriteFile(path, "x,y\n1,2\n3,4\n"), absl::OkStatus());
  ExpectRefusedAtOnce(TrainWords({{"--data", path}}), "bad.safetensors.*safetensors");
  ExpectRefusedAtOnce(TrainWords({{"--data", scratch_ / "absent"}}), "absent.*No such file");
  ExpectRefusedAtOnce(TrainWords({{"--init", data_}}), "data.safetensors.*'x'");
}

TEST_F(BadJobInput, AnIdOutOfRangeIsNamedBeforeAnythingStarts) {
  std::vector<int64_t> users(24, 5);
  users[20] = 1'000'000;
  const auto ids = [](const char* name, const std::vector<int64_t>& values) {
    return TensorBytes{name, proto::VarType::INT64, {24, 1}, BytesOf(values)};
  };
  const fs::path path = scratch_ / "clicks.safetensors";
  WriteTensors(path,
               {ids("user", users),
                ids("item", std::vector<int64_t>(24, 7)),
                {.name = "clicked", .shape = {24, 1}, .bytes = BytesOf(std::vector<float>(24))}});
  std::vector<std::string> words =
      TrainWords({{"--startup", SourcePath("examples/click_model/startup.pb")},
                  {"--data", path},
                  {"--init", ""}});
  words[1] = SourcePath("examples/click_model/main.pb");
  ExpectRefusedAtOnce(words, "'user' has 1000000 in row 20.*'user_table' are 0 to 999999");
}

TEST_F(BadJobInput, BadFlagsAreNamedBeforeAnythingStarts) {
  const std::vector<std::pair<FlagValues, std::string>> cases = {
      {{{"--batch-size", "0"}}, "--batch-size"},
      {{{"--data", ""}}, "--data is required"},
      {{{"--failure-timeout", "soon"}}, "--failure-timeout: 'soon' is not a time"},
      {{{"--step-timeout", "0"}}, "--step-timeout: '0' is not a time"},
      {{{"--learning-rate", "fast"}}, "--learning-rate: .*fast"},
      {{{"--staleness", "2"}}, "--staleness needs --mode async"},
      {{{"--threads", "4294967297"}}, "--threads: give at most"},
      {{{"--target", "fluid-1.8"}}, "train runs native plans"},
      {{{"--trainers", "600"}}, "at most 512 processes"},
  };
  for (const auto& [flags, pattern] : cases) ExpectRefusedAtOnce(TrainWords(flags), pattern);
}

TEST_F(BadJobInput, TheMissingOpsOfBothRolesAreNamedBeforeAnythingStarts) {
  for (const auto& [fixture, op] :
       {std::pair{"lookup_in_rnn", "sequence_pool"}, {"dpsgd", "dpsgd"}}) {
    std::vector<std::string> words =
        TrainWords({{"--startup", FixturePath(fixture) / "startup.pb"}, {"--init", ""}});
    words[1] = FixturePath(fixture) / "main.pb";
    ExpectRefusedAtOnce(words, absl::StrCat("blockmap: .*", op));
  }
}

TEST_F(BadJobInput, APortInUseIsNamed) {
  const Listener other;
  ExpectRefusedAtOnce(TrainWords({{"--pservers", other.endpoint()}}),
                      other.endpoint() + ".*in use");
  Plan(1, 1);
  StartPserver(0, {{"--pservers", other.endpoint()}});
  const Outcome outcome = WaitFor("pserver 0");
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(LastLine(outcome.err), HasSubstr(other.endpoint()));
}

// If both could bind, the kernel would deal out the trainers between them.
TEST_F(BadJobInput, ASecondPserverCannotShareTheFirstOnesPort) {
  Plan(1, 1);
  StartPserver(0);
  ASSERT_TRUE(Eventually([&] { return RunBlockmap({"status", run_}).status == 0; }));
  const Outcome second = RunBlockmap({"pserver", run_});
  EXPECT_EQ(second.status, 2);
  EXPECT_THAT(LastLine(second.err), HasSubstr(endpoints()[0]));
  StartTrainer(0);
  ExpectAllSucceed();
  ExpectWeightsOfOneProcess();
}

TEST_F(BadJobInput, ASecondJobOnOneFolderIsRefusedAndDisturbsNothing) {
  const std::unique_ptr<Process> first = StartEndlessTraining();
  const std::string map = RunFile("block_map.json");
  const Outcome second = Train({{"--pservers", "3"}});
  EXPECT_EQ(second.status, 2);
  EXPECT_THAT(second.err, HasSubstr("another job is running in"));
  EXPECT_EQ(RunFile("block_map.json"), map);
  EXPECT_FALSE(fs::exists(run_ / "earlier"));
  EXPECT_EQ(RunBlockmap({"status", run_}).status, 0);
}

TEST_F(BadJobInput, ATrainerOfAnotherJobIsTurnedAwayAndTheJobGoesOn) {
  Plan(2, 2);
  for (int j : {0, 1}) StartPserver(j);
  const fs::path other = scratch_ / "other";
  const std::string in_order = endpoints()[0] + "," + endpoints()[1];
  ASSERT_EQ(RunBlockmap({"transpile", FixturePath("line/main.pb"), "--startup",
                         FixturePath("line/startup.pb"), "--pservers", in_order, "--trainers", "2",
                         "--out", other})
                .status,
            0);
  const auto expect_turned_away = [](const Outcome& outcome, const auto& message) {
    EXPECT_EQ(outcome.status, 2) << outcome.err;
    EXPECT_THAT(LastLine(outcome.err), message);
  };
  expect_turned_away(RunStrayTrainer(other, {}), AllOf(HasSubstr(ReadBlockMap(other)->fingerprint),
                                                       HasSubstr(ReadBlockMap(run_)->fingerprint)));
  expect_turned_away(RunStrayTrainer(run_, {{"--pservers", endpoints()[1] + "," + endpoints()[0]}}),
                     AllOf(HasSubstr("pserver 0"), HasSubstr("pserver 1"), HasSubstr("order")));
  expect_turned_away(RunStrayTrainer(run_, {{"--trainers", "3"}}), HasSubstr("trainers"));
  for (int i : {0, 1}) StartTrainer(i);
  ExpectAllSucceed();
  ExpectWeightsOfOneProcess();
}

TEST_F(BadJobInput, ATrainerWithAnotherStartOrOtherBatchesIsTurnedAway) {
  Plan(1, 2);
  const Process& pserver = StartPserver(0);
  StartTrainer(0);
  ASSERT_TRUE(Eventually([&] {
    return RunBlockmap({"status", run_}).out.ends_with(" s for trainer 1\n");
  })) << pserver.ErrSoFar();
  const std::string same = "--batch-size 12 on 121 samples";
  for (const auto& [flags, message] : std::vector<std::pair<FlagValues, std::string>>{
           {{{"--init", ""}}, "--seed 0 and no --init, but the pserver --seed 0 and an --init"},
           {{{"--seed", "7"}}, "it has --seed 7"},
           {{{"--batch-size", "6"}}, "--batch-size 6 on 121 samples, but trainer 0 " + same},
           {{{"--shuffle", kOn}}, "--shuffle on 121 samples, but trainer 0 " + same}}) {
    StartTrainer(1, flags);
    const Outcome outcome = WaitFor("trainer 1");
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(LastLine(outcome.err), HasSubstr(message));
  }
}

TEST_F(BadJobInput, PserversThatStartFromDifferentValuesServeNoClient) {
  Plan(2, 1);
  StartPserver(0);
  StartPserver(1, {{"--init", ""}});
  const absl::Status refusal = Client::Connect({.plan = run_}, 0).status();
  EXPECT_THAT(std::string(refusal.message()),
              AllOf(HasSubstr("no --init"), HasSubstr("give every pserver the same")));
}

TEST_F(BadJobInput, ASecondTrainerOfOneRankIsTurnedAwayAndTheJobGoesOn) {
  Plan(2, 2);
  ASSERT_NO_FATAL_FAILURE(StartEndlessJob());
  const Outcome second = RunStrayTrainer(run_, {{"--rank", "1"}});
  EXPECT_EQ(second.status, 2);
  EXPECT_THAT(LastLine(second.err), HasSubstr("trainer 1"));
  const Process& pserver = *processes_.at("pserver 0");
  const size_t logged = pserver.ErrSoFar().size();
  EXPECT_TRUE(Eventually([&] { return pserver.ErrSoFar().size() > logged + 2000; }));
}

TEST_F(BadJobInput, AProcessWithoutAPlaceOrAPlanSaysWhatItNeeds) {
  Plan(2, 2);
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"pserver", run_}, "Give --index"},
      {{"pserver", scratch_ / "absent"}, "absent"},
      {{"pserver", run_, "--index", "0", "--pservers", endpoints()[0]}, "is for 2 pservers"},
      {{"pserver", run_, "--index", "0", "--staleness", "1"}, "async"},
      {{"pserver", run_, "--index", "0", "--listen", "nowhere"}, "nowhere"},
      {{"trainer", run_, "--data", data_, "--batch-size", "2"}, "Give --rank"},
      {{"trainer", run_, "--rank", "0", "--batch-size", "2"}, "--data"},
  };
  for (const auto& [words, message] : cases) {
    const Outcome outcome = RunBlockmap(words);
    EXPECT_EQ(outcome.status, 2) << message;
    EXPECT_THAT(LastLine(outcome.err), HasSubstr(message));
  }
}

}  // namespace
}  // namespace blockmap::test
