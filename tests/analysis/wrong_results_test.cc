// Programs that would train, but not as one process does, are refused with the remedy.
#include <gmock/gmock.h>

#include "plan/folder.h"
#include "runtime/trainer/trainer.h"
#include "tests/support/locations.h"
#include "tests/support/plans.h"
#include "tests/support/refusal.h"

namespace blockmap::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

ProgramPair WithSquareAs(const std::string& type) {
  ProgramPair programs = FixturePrograms("sgd_v1");
  Op& op = *std::ranges::find(programs.main.top().ops, "square", &Op::type);
  op.type = type;
  op.SetAttr(BoolAttr("normalize", true));
  return programs;
}

// As Paddle's error_clip leaves it.
ProgramPair WithClippedError(const std::string& fixture) {
  ProgramPair programs = FixturePrograms(fixture);
  std::vector<Op>& ops = programs.main.top().ops;
  const auto writer = std::ranges::find(ops, "square_grad", &Op::type);
  const std::string error = writer->Output("X@GRAD");
  ops.insert(writer + 1, {.type = "clip",
                          .inputs = {{"X", {error}}},
                          .outputs = {{"Out", {error}}},
                          .attrs = {IntAttr("op_role", 1)}});
  return programs;
}

TEST(SharedBatch, AnOpThatNeedsAllOfItIsRefusedOnlyForSeveralSyncTrainers) {
  const std::vector<std::pair<ProgramPair, std::string>> cases = {
      {WithSquareAs("sigmoid_cross_entropy_with_logits"), "set normalize=False"},
      {WithSquareAs("sync_batch_norm"), "use batch_norm"},
      {WithClippedError("sgd_v1"), "in place of the error_clip"}};
  for (const auto& [programs, remedy] : cases) {
    EXPECT_THAT(Refusal(VerifiedPlan(programs, SmallBlocks(2))), HasSubstr(remedy));
    EXPECT_TRUE(VerifiedPlan(programs, {.pservers = "2", .trainers = 1}).ok()) << remedy;
    EXPECT_TRUE(VerifiedPlan(programs, SmallBlocks(2, Mode::kAsync)).ok()) << remedy;
  }
}

TEST(SharedBatch, ASummedLossMayClipEachSamplesError) {
  EXPECT_THAT(VerifiedPlan(WithClippedError("sum_loss"), SmallBlocks(2)).value().map.warnings,
              testing::IsEmpty());
}

// The built-in trainer's first complaint. It checks the rate before it opens the data.
std::string Complaint(const ProgramPair& programs, const std::vector<RateChange>& rates = {}) {
  const ScratchFolder scratch;
  Plan plan = VerifiedPlan(programs, SmallBlocks(2)).value();
  TrainerOptions options = {.data = scratch / "absent", .batch_size = 2, .learning_rates = rates};
  options.job.plan = scratch / "plan";
  EXPECT_TRUE(WritePlan(plan, options.job.plan).ok());
  return std::string(CheckTrainerCanRun(options).message());
}

TEST(OutsideRate, TheBuiltInTrainerMustBeGivenASchedulersRates) {
  const ProgramPair scheduled = FixturePrograms("lr_scheduler_v2");
  EXPECT_THAT(Complaint(scheduled), HasSubstr("give --learning-rate"));
  EXPECT_THAT(Complaint(scheduled, {{0, 0.1}}), HasSubstr("absent"));
  EXPECT_THAT(Complaint(FixturePrograms("constant_rate_v2")), HasSubstr("absent"));
}

TEST(OutsideRate, NorDoesItTrainAtARateThatStaysZero) {
  ProgramPair programs = FixturePrograms("sgd_v1");
  EXPECT_THAT(Complaint(programs), Not(HasSubstr("give --learning-rate")));
  for (Op& op : programs.startup.top().ops) {
    if (op.Output("Out").starts_with("learning_rate")) op.SetAttr(FloatAttr("value", 0));
  }
  EXPECT_THAT(Complaint(programs), HasSubstr("give --learning-rate"));
}

}  // namespace
}  // namespace blockmap::test
