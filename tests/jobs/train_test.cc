// `blockmap train`, when all goes well.
#include "tests/support/line_job.h"

namespace blockmap::test {
namespace {

using ::testing::HasSubstr;
using TrainJob = LineJob;

std::vector<std::string> DigitsWords(const FlagValues& flags) {
  return CommandLine({"train", SourcePath("examples/digits/main.pb")}, flags,
                     {{"--startup", SourcePath("examples/digits/startup.pb")},
                      {"--data", SourcePath("examples/digits/train.safetensors")},
                      {"--batch-size", "64"}});
}

TEST_F(TrainJob, EqualsOneProcessAndLeavesAWholeRunFolder) {
  const Outcome outcome = Train();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  ExpectWeightsOfOneProcess();
  EXPECT_THAT(outcome.out, HasSubstr("Trained 11 steps (121 samples) in "));
  EXPECT_THAT(outcome.out, HasSubstr("Weights: " + weights_.string()));
  EXPECT_THAT(outcome.err, HasSubstr("trainer 0: step: 11/11, "));
  EXPECT_EQ(RunBlockmap({"verify", run_}).status, 0);
  std::vector<std::string> inspect = {"inspect"};
  for (const std::string log : {"serverlog.0", "serverlog.1", "workerlog.0", "workerlog.1"}) {
    EXPECT_THAT(RunFile("log/" + log), HasSubstr("block map: {'out_")) << log;
    inspect.push_back(run_ / "log" / log);
  }
  EXPECT_EQ(RunBlockmap(inspect).status, 0);
}

TEST_F(TrainJob, PserversWithoutBlocksSaySoAndHoldNothingUp) {
  const Outcome outcome = Train({{"--pservers", "4"}, {"--min-block-size", ""}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  ExpectWeightsOfOneProcess();
  EXPECT_THAT(outcome.err, HasSubstr("idle pservers, which own no block: 2-3"));
  EXPECT_THAT(RunFile("log/serverlog.3"), HasSubstr("no block"));
}

TEST_F(TrainJob, ZeroStepsWriteTheInitialWeights) {
  const Outcome outcome = Train({{"--steps", "0"}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(ReadLine(weights_), InitialLine());
}

TEST_F(TrainJob, TheRateChangesAtTheGivenSteps) {
  const Outcome outcome = Train({{"--learning-rate", "0:0.05,2:0.2,3:0"}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  Line line = InitialLine();
  for (int step = 0; step < 3; ++step) {
    Descend(line, std::span(samples_).subspan(step * kBatchSize, kBatchSize),
            step < 2 ? 0.05 : 0.2);
  }
  ExpectWeights(line);
}

TEST_F(TrainJob, GoesOnFromItsOwnWeightsAndKeepsTheEarlierRun) {
  const std::span<const Sample> samples(samples_);
  ASSERT_EQ(Train({{"--steps", "4"}}).status, 0);
  const std::string first_weights = RunFile("weights.safetensors");
  const Outcome outcome = Train({{"--init", weights_},
                                 {"--start-over", kOn},
                                 {"--data", Feed("rest", samples.subspan(4 * kBatchSize))}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  ExpectWeightsOfOneProcess();
  EXPECT_TRUE(RunFile("earlier/1/weights.safetensors") == first_weights);
}

TEST_F(TrainJob, EightPserversAndSixteenTrainersGiveTheBitsOfOnePserver) {
  const auto weights_on = [&](const std::string& pservers) {
    const Outcome outcome = RunBlockmap(DigitsWords({{"--pservers", pservers},
                                                     {"--trainers", "16"},
                                                     {"--min-block-size", "64"},
                                                     {"--steps", "25"},
                                                     {"--start-over", kOn},
                                                     {"--shuffle", kOn},
                                                     {"--out", run_}}));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return RunFile("weights.safetensors");
  };
  const std::string on_eight = weights_on("8");
  EXPECT_THAT(RunFile("log/serverlog.7"), HasSubstr("pserver 7: step: 25, "));
  EXPECT_FALSE(on_eight.empty());
  EXPECT_TRUE(on_eight == weights_on("1"));
}

// With the flags of scripts/demo.
TEST_F(TrainJob, ReadsHeldOutDigits) {
  const Outcome outcome =
      RunBlockmap(DigitsWords({{"--pservers", "2"},
                               {"--trainers", "2"},
                               {"--eval-data", SourcePath("examples/digits/held_out.safetensors")},
                               {"--epochs", "8"},
                               {"--shuffle", kOn},
                               {"--out", run_}}));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  ASSERT_THAT(outcome.out, ::testing::ContainsRegex("Evaluation on 360 samples: .*accuracy "));
  const std::string label = "accuracy ";
  EXPECT_GE(std::stod(outcome.out.substr(outcome.out.find(label) + label.size())), 0.95);
}

}  // namespace
}  // namespace blockmap::test
