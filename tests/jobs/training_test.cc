// Epochs, uneven batches and evaluation, through `blockmap train`.
#include <gmock/gmock.h>

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "tests/support/arrays.h"
#include "tests/support/plans.h"
#include "tests/support/process.h"

namespace blockmap::test {
namespace {

using Json = nlohmann::json;
using Words = std::vector<std::string>;
using testing::ElementsAre;
using testing::HasSubstr;

class BuiltInTrainer : public testing::Test {
 protected:
  Outcome TryToTrain(const std::string& fixture, int trainers, Words words = {}) const {
    words.insert(words.begin(),
                 {"train", FixturePath(fixture + "/main.pb"), "--startup",
                  FixturePath(fixture + "/startup.pb"), "--pservers", "2", "--trainers",
                  std::to_string(trainers), "--data", WriteArrays(data_, feed_), "--batch-size",
                  "5", "--epochs", "3", "--no-checkpoints", "--out", scratch_ / "run"});
    return RunBlockmap(words);
  }

  Arrays Train(const std::string& fixture, int trainers, const Words& words = {}) const {
    const Outcome outcome = TryToTrain(fixture, trainers, words);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.status == 0 ? ReadArrays(scratch_ / "run/weights.safetensors") : Arrays();
  }

  // From each of the last run's evaluations that has it.
  std::vector<double> Evaluated(const std::string& figure) const {
    std::vector<double> values;
    std::ifstream lines(scratch_ / "run/metrics/trainer_0.jsonl");
    for (std::string line; std::getline(lines, line);) {
      const Json record = Json::parse(line);
      if (record.contains("eval_loss") && record.contains(figure)) values.push_back(record[figure]);
    }
    return values;
  }

  ScratchFolder scratch_;
  const std::filesystem::path data_ = scratch_ / "feed.safetensors";
  // Three trainers get 2, 2 and 1 of these samples, and then 1, 1 and none.
  Arrays feed_ = {{"x", RandomArray({7, 64}, 1)},
                  {"y", RandomArray({7, 1}, 2)},
                  {"ids", IdColumn({0, 1999, 3, 7, 0, 1000, 3})},
                  {"other_ids", IdColumn({6, 2, 2, 1998, 5, 6, 0})},
                  {"label", IdColumn({1, 1, 1999, -100, 4, 0, 3})},
                  {"rate", {{1}, {0.01}}}};
};

double MaxDifference(const Arrays& first, const Arrays& second) {
  EXPECT_FALSE(first.empty());
  double largest = 0;
  for (const auto& [name, array] : first) {
    for (size_t i = 0; i < array.values.size(); ++i) {
      const double difference = std::abs(array.values[i] - second.at(name).values.at(i));
      largest = std::max(largest, difference / (1 + std::abs(array.values[i])));
    }
  }
  return largest;
}

class EachProgram : public BuiltInTrainer, public testing::WithParamInterface<const char*> {};

TEST_P(EachProgram, UnevenShuffledBatchesEqualOneTrainerAndEvaluationChangesNothing) {
  const Arrays alone = Train(GetParam(), 1, {"--shuffle"});
  const Arrays shared = Train(GetParam(), 3, {"--shuffle"});
  EXPECT_LT(MaxDifference(alone, shared), 2e-5);
  EXPECT_EQ(MaxDifference(shared, Train(GetParam(), 3, {"--shuffle", "--eval-data", data_})), 0);
  EXPECT_THAT(Evaluated("step"), ElementsAre(2, 4, 6));
}

INSTANTIATE_TEST_SUITE_P(Fixtures, EachProgram,
                         testing::Values("sgd_v3", "fed_rate", "step_counter_in_forward",
                                         "penalty_loss", "frozen_distributed_table",
                                         "table_looked_up_twice", "tied_table", "lazy_adam_v2"),
                         [](const auto& fixture) { return fixture.param; });

TEST_F(BuiltInTrainer, TheSeedChoosesTheShuffle) {
  const std::string init = WriteArrays(scratch_ / "init", {{"table", RandomArray({2000, 16}, 3)}});
  const auto train = [&](Words words) {
    words.insert(words.end(), {"--init", init});
    return Train("tied_table", 2, words);
  };
  const Arrays shuffled = train({"--shuffle", "--seed", "1"});
  EXPECT_EQ(MaxDifference(shuffled, train({"--shuffle", "--seed", "1"})), 0);
  EXPECT_GT(MaxDifference(shuffled, train({"--shuffle", "--seed", "2"})), 1e-3);
  EXPECT_EQ(MaxDifference(train({"--seed", "1"}), train({"--seed", "2"})), 0);
}

TEST_F(BuiltInTrainer, EvaluationGivesTheMeanLossAndTheShareOfLabelsThatCount) {
  // The score of class c for id i is row i times row c: 4 if both are 0, and otherwise 0.
  Array table = {{2000, 16}, std::vector<double>(32000)};
  table.values[0] = 2;
  const std::string init = WriteArrays(scratch_ / "init", {{"table", table}});
  const std::string held_out = WriteArrays(
      scratch_ / "held_out",
      {{"ids", IdColumn({0, 0, 0, 0, 0, 0})}, {"label", IdColumn({0, 9, -100, 0, 0, 5})}});
  Train("tied_table", 2, {"--init", init, "--steps", "0", "--eval-data", held_out});
  const double wrong = std::log(std::exp(4) + 1999);
  EXPECT_THAT(Evaluated("eval_loss"),
              ElementsAre(testing::DoubleNear((3 * (wrong - 4) + 2 * wrong) / 6, 1e-5)));
  EXPECT_THAT(Evaluated("eval_accuracy"), ElementsAre(testing::DoubleNear(0.6, 1e-6)));
}

TEST_F(BuiltInTrainer, ASummedLossIsEvaluatedPerSampleAndARegressionHasNoAccuracy) {
  const Words words = {"--steps", "0", "--eval-data", data_};
  Train("sgd_v1", 1, words);
  const double mean = Evaluated("eval_loss").at(0);
  Train("sum_loss", 1, words);
  EXPECT_THAT(Evaluated("eval_loss"), ElementsAre(testing::DoubleNear(mean, 1e-5)));
  EXPECT_THAT(Evaluated("eval_accuracy"), testing::IsEmpty());
}

TEST_F(BuiltInTrainer, AComputedIdOutOfRangeEndsTheJobInItsStep) {
  feed_["other_ids"].values[6] = 1999;  // The program adds 1.
  const Outcome outcome = TryToTrain("table_looked_up_twice", 2);
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, testing::ContainsRegex("trainer 1.*step 2: .* has id 2000"));
  EXPECT_THAT(outcome.err, HasSubstr("table 'table' has the rows 0 to 1999"));
}

}  // namespace
}  // namespace blockmap::test
