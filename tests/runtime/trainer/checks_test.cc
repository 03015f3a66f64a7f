// What a trainer refuses before it connects.
#include <gmock/gmock.h>

#include "plan/folder.h"
#include "runtime/trainer/trainer.h"
#include "tests/support/arrays.h"
#include "tests/support/locations.h"
#include "tests/support/plans.h"

namespace blockmap {
namespace {

using proto::VarType;
using test::Arrays;
using test::IdColumn;
using test::RandomArray;
using testing::AllOf;
using testing::HasSubstr;

class TrainerChecks : public testing::Test {
 protected:
  // The refusal's message, or "".
  std::string Check(const std::string& fixture, const Arrays& feed) {
    Plan plan = test::RealPlan(fixture, 2);
    EXPECT_EQ(WritePlan(plan, options_.job.plan), absl::OkStatus());
    test::WriteArrays(options_.data, feed);
    const absl::Status status = CheckTrainerCanRun(options_);
    EXPECT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << status;
    return std::string(status.message());
  }

  std::string CheckWith(const std::string& name, const test::Array& array) {
    Arrays feed = plain_;
    feed[name] = array;
    return Check("sgd_v1", feed);
  }

  test::ScratchFolder scratch_;
  const Arrays plain_ = {{"x", RandomArray({3, 64}, 1)}, {"y", RandomArray({3, 1}, 2)}};
  TrainerOptions options_ = {
      .job = {.plan = scratch_ / "plan"}, .data = scratch_ / "feed.safetensors", .batch_size = 2};
};

TEST_F(TrainerChecks, AFeedMayHaveOtherTensorsAndDifferByDimensionsOfOne) {
  EXPECT_EQ(CheckWith("notes", RandomArray({7}, 1)), "");
  EXPECT_EQ(CheckWith("y", RandomArray({3}, 1)), "");
  EXPECT_EQ(CheckWith("x", RandomArray({3, 1, 64}, 1)), "");
}

TEST_F(TrainerChecks, AFeedThatDoesNotFitNamesTheTensorAndWhatIsWanted) {
  EXPECT_THAT(Check("sgd_v1", {{"X", plain_.at("x")}}),
              HasSubstr("no tensor for the program's inputs 'x', 'y'; it has 'X'"));
  EXPECT_THAT(CheckWith("x", RandomArray({3, 8, 8}, 1)),
              HasSubstr("tensor 'x': it is [3, 8, 8] but the program takes [samples, 64]"));
  EXPECT_THAT(CheckWith("y", RandomArray({}, 1)), HasSubstr("takes [samples, 1]"));
  EXPECT_THAT(CheckWith("y", {{3, 1}, {1, 2, 3}, VarType::FP64}),
              HasSubstr("tensor 'y': it is float64 but the program takes float32"));
  EXPECT_THAT(CheckWith("y", RandomArray({4, 1}, 1)), HasSubstr("'x' has 3 samples but 'y' has 4"));
}

TEST_F(TrainerChecks, OnlyATrainersOwnDataMayBeEmpty) {
  const Arrays empty = {{"x", RandomArray({0, 64}, 1)}, {"y", RandomArray({0, 1}, 1)}};
  EXPECT_THAT(Check("sgd_v1", empty), HasSubstr("has no samples"));
  options_.own_data = true;
  EXPECT_EQ(Check("sgd_v1", empty), "");
}

TEST_F(TrainerChecks, IdsAndLabelsOutOfRangeAreNamedWithTheirRow) {
  const test::Array good = IdColumn({0, 1999, 5});
  EXPECT_EQ(Check("tied_table", {{"ids", good}, {"label", IdColumn({0, -100, 1999})}}), "");
  EXPECT_THAT(Check("tied_table", {{"ids", good}, {"label", IdColumn({0, 2000, 1})}}),
              AllOf(HasSubstr("'label' has 2000 in row 1"), HasSubstr("classes are 0 to 1999")));
  EXPECT_THAT(Check("tied_table", {{"ids", IdColumn({0, 1, -1})}, {"label", good}}),
              HasSubstr("'ids' has -1 in row 2"));
  const Arrays remote = {{"ids", IdColumn({0, 1, 4294967298})}, {"y", plain_.at("y")}};
  EXPECT_THAT(Check("lazy_adam_v2", remote),
              AllOf(HasSubstr("has 4294967298 in row 2"), HasSubstr("rows of table 'table'")));
  options_.steps = 1;
  EXPECT_EQ(Check("lazy_adam_v2", remote), "");
}

TEST_F(TrainerChecks, AFedRateIsOneNumber) {
  Arrays feed = plain_;
  feed["rate"] = {{}, {0.1}};
  EXPECT_EQ(Check("fed_rate", feed), "");
  feed["rate"] = RandomArray({3}, 1);
  EXPECT_THAT(Check("fed_rate", feed), HasSubstr("it is [3] but the program takes one number"));
}

TEST_F(TrainerChecks, AllMissingOpsAreNamed) {
  EXPECT_THAT(
      Check("model_average", plain_),
      HasSubstr("lacks 3 ops of this program: average_accumulates, batch_norm, batch_norm_grad"));
  EXPECT_THAT(Check("lookup_in_rnn", plain_),
              AllOf(HasSubstr("sequence_pool"), HasSubstr("while_grad")));
  EXPECT_THAT(Check("float16_master_v2", plain_), HasSubstr("blockmap_round"));
}

TEST_F(TrainerChecks, TheEvaluationDataAndInitialValuesAreCheckedToo) {
  options_.eval_data = test::WriteArrays(scratch_ / "held_out", {{"x", plain_.at("x")}});
  EXPECT_THAT(Check("sgd_v1", plain_), AllOf(HasSubstr("held_out"), HasSubstr("input 'y'")));
  options_.eval_data.clear();
  options_.init = test::WriteArrays(scratch_ / "warm", {{"b", RandomArray({32}, 1)}});
  EXPECT_THAT(Check("sgd_v1", plain_), HasSubstr("it is [32] but the program's is [320]"));
}

TEST_F(TrainerChecks, TheWeightsNeedAPlaceOfTheirOwn) {
  options_.weights = options_.data;
  EXPECT_THAT(Check("sgd_v1", plain_), HasSubstr("would replace the data"));
  options_.weights = scratch_ / "absent/weights";
  EXPECT_THAT(Check("sgd_v1", plain_), HasSubstr("absent/weights"));
}

}  // namespace
}  // namespace blockmap
