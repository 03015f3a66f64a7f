// A plan's source, and the plans that are made from it for a running job.
#include "transpiler/replan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>

#include "plan/bind.h"
#include "plan/codec/codec.h"
#include "plan/endpoints.h"
#include "plan/epoch.h"
#include "plan/folder.h"
#include "plan/folder_layout.h"
#include "plan/source.h"
#include "tests/planning/guided_plans.h"
#include "tests/support/random_models.h"
#include "tests/support/refusal.h"
#include "tests/support/table_options.h"
#include "transpiler/transpile.h"

namespace blockmap::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

Replanning For(int pservers) { return {*ParseEndpoints(absl::StrCat(pservers))}; }

std::string TrainerWithoutLayout(const Plan& plan) {
  std::string bytes;
  for (Program program : {plan.trainers[0].main, plan.trainers[0].startup}) {
    program.header.clear_blockmap_plan();
    for (Op& op : program.top().ops) {
      std::erase_if(op.attrs, [](const Attr& attr) {
        return attr->name() == "blocks" || attr->name() == "pservers";
      });
    }
    bytes += SerializeProgram(program);
  }
  return bytes;
}

std::vector<std::string> NamesIn(const BlockMap& map) {
  std::vector<std::string> names;
  names.reserve(map.variables.size() + map.persistables.size());
  for (const Variable& each : map.variables) names.push_back(each.name);
  for (const Persistable& each : map.persistables) names.push_back(each.name);
  return names;
}

class PlanWithSource : public ::testing::Test {
 protected:
  absl::StatusOr<Plan> TranspileQuietly(const ProgramPair& programs,
                                        const TranspileOptions& options) {
    const std::filesystem::path main = plans_.Write("main", SerializeProgram(programs.main));
    const std::filesystem::path startup =
        plans_.Write("startup", SerializeProgram(programs.startup));
    ::testing::internal::CaptureStderr();
    absl::StatusOr<Plan> plan = TranspileToPlan(main, startup, options, folder_);
    ::testing::internal::GetCapturedStderr();
    return plan;
  }
  Plan SmallPlan(int replicas = 1) {
    TranspileOptions options = SmallBlocks(3);
    options.replicas = replicas;
    return TranspileQuietly(FixturePrograms("global_norm_sparse_l2"), options).value();
  }

  GuidedPlans plans_;
  ScratchFolder scratch_;
  std::filesystem::path folder_ = scratch_ / "plan";
};

TEST_F(PlanWithSource, KeepsItThroughReadingBindingAndWriting) {
  const Plan written = SmallPlan();
  EXPECT_EQ(ParseSource(written.source).value().main_program,
            SerializeProgram(FixturePrograms("global_norm_sparse_l2").main));
  Plan plan = ReadPlan(folder_).value();
  ASSERT_EQ(BindPlan(plan, {"a:1", "b:1", "c:1"}, 5), absl::OkStatus());
  ASSERT_EQ(WritePlan(plan, scratch_ / "copy"), absl::OkStatus());
  EXPECT_EQ(ReadPlanSource(scratch_ / "copy", plan.map).value(), written.source);
  EXPECT_EQ(RebuildPlan(plan.source, plan.map).value().map, plan.map);
}

TEST_F(PlanWithSource, IsDamagedIfThatIs) {
  const Plan plan = SmallPlan();
  ASSERT_TRUE(WriteFile(folder_ / kSourceFile, plan.source + "x").ok());
  EXPECT_THAT(Refusal(ReadPlanSource(folder_, plan.map)), HasSubstr("damaged or replaced"));
  EXPECT_THAT(VerifyPlan(folder_).value(),
              ElementsAre(HasSubstr("plan_source.bin: it is damaged")));
}

TEST_F(PlanWithSource, LeavesNoneBehindWhenAPlanWithoutOneReplacesIt) {
  SmallPlan();
  Plan older = RealPlan("sgd_v1", 2);
  ASSERT_EQ(WritePlan(older, folder_), absl::OkStatus());
  EXPECT_FALSE(exists(folder_ / kSourceFile));
  EXPECT_EQ(ReadPlanSource(folder_, older.map).value(), "");
  EXPECT_THAT(Refusal(Replan("", older.map, For(3))),
              HasSubstr("transpile again with this release"));
  EXPECT_THAT(Refusal(RebuildPlan("", older.map)), HasSubstr("transpile again with this release"));
}

TEST(SourceFormat, WritesAndReadsStoredVersion1) {
  const PlanSource source = {"main",     "startup", R"({"tables": {}})", {"t", "u"},
                             "bfloat16", 1024,      Mode::kAsync,        LossReduction::kSum};
  std::string stored = ReadFile(SourcePath("tests/fixtures/formats/plan_source_v1.bin")).value();
  EXPECT_EQ(SerializeSource(source), stored);
  EXPECT_EQ(ParseSource(stored).value(), source);
  EXPECT_THAT(Refusal(ParseSource(stored.substr(0, 22))), HasSubstr("is damaged"));
  stored[kSourceStart.size() + 1] = 2;
  EXPECT_THAT(Refusal(ParseSource(stored)), HasSubstr("newer than 1; upgrade blockmap"));
}

TEST_F(PlanWithSource, AnyModelCanBeResizedAndThenRebuiltFromItsMap) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    ModelSpec model = RandomModel(dice);
    for (ParameterSpec& each : model.parameters) {
      if (each.optimizer == "mystery") each.optimizer = "sgd";
    }
    TranspileOptions options = RandomOptions(dice);
    options.mode = Mode::kSync;
    options.replicas = 1 + static_cast<int>(dice.Below(3));
    options.pservers = absl::StrCat(options.replicas + dice.Below(5));
    const Plan first = TranspileQuietly(ModelPrograms(model), options).value();
    ASSERT_TRUE(AllBytes(RebuildPlan(first.source, first.map).value()) == AllBytes(first));
    BlockMap current = first.map;
    for (int resize = 0; resize < 3; ++resize) {
      const Replanning wanted = For(options.replicas + static_cast<int>(dice.Below(8)));
      const absl::StatusOr<Plan> next = Replan(first.source, current, wanted);
      ASSERT_TRUE(next.ok()) << next.status();
      current = ParseBlockMap(BlockMapJson(next->map)).value();
      ASSERT_EQ(current.pservers, wanted.pservers);
      ASSERT_EQ(current.replicas, options.replicas);
      ASSERT_EQ(current.trainers, options.trainers);
      ASSERT_EQ(NamesIn(current), NamesIn(first.map));
      ASSERT_TRUE(TrainerWithoutLayout(*next) == TrainerWithoutLayout(first));
      const Plan rebuilt = RebuildPlan(next->source, current).value();
      ASSERT_EQ(rebuilt.map, next->map);
      ASSERT_TRUE(AllBytes(rebuilt) == AllBytes(*next));
    }
  }
}

TEST_F(PlanWithSource, KeepsTheOptionsThatShapeItsPrograms) {
  const ModelSpec model = {.parameters = {TableOf("t", 100), TableOf("u", 100)}};
  const Plan plan = [&] {
    const TableOptions options(R"("optimizer": "adagrad", "learning_rate": 0.5)",
                               {.pservers = "2",
                                .loss_reduction = LossReduction::kSum,
                                .hashed = {"u"},
                                .transit_dtype = "float16"});
    return TranspileQuietly(ModelPrograms(model), options.get()).value();
  }();
  EXPECT_TRUE(AllBytes(Replan(plan.source, plan.map, For(2)).value()) == AllBytes(plan));
}

TEST_F(PlanWithSource, MatchesPserversByIndexAndLogsNothing) {
  const Plan plan = SmallPlan();
  Replanning wanted = {plan.map.pservers};
  std::ranges::reverse(wanted.pservers);
  ::testing::internal::CaptureStderr();
  auto other = std::async([&] { return Replan(plan.source, plan.map, wanted).value().map; });
  const BlockMap map = Replan(plan.source, plan.map, wanted).value().map;
  EXPECT_EQ(other.get(), map);
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
  EXPECT_EQ(map.fingerprint, plan.map.fingerprint);
}

TEST_F(PlanWithSource, IsRebalancedByAProfile) {
  const ModelSpec model = {.parameters = {TableOf("t", 1'000'000)}};
  const Plan plan =
      TranspileQuietly(ModelPrograms(model), {.pservers = "4", .policy = Policy::kRoundRobin})
          .value();
  Replanning wanted = For(4);
  wanted.profile = plans_.ProfileOf(model, Zipf());
  const BlockMap map = Replan(plan.source, plan.map, wanted).value().map;
  EXPECT_TRUE(BalanceOf(map).has_traffic);
  EXPECT_LE(BalanceOf(map).traffic_imbalance, 1.05);
  EXPECT_EQ(RebuildPlan(plan.source, map).value().map, map);
}

TEST_F(PlanWithSource, RegainsItsReplicasFromAMapThatLacksSome) {
  const Plan plan = SmallPlan(2);
  const BlockMap lacking = MapInForce(plan.map, {true, true, false});
  EXPECT_EQ(Replan(plan.source, lacking, For(2)).value().map.replicas, 2);
  EXPECT_THAT(Refusal(RebuildPlan(plan.source, lacking)), HasSubstr("has 1 owner instead of 2"));
}

TEST_F(PlanWithSource, RefusesWhatCannotBe) {
  const Plan plan = SmallPlan(2);
  const auto refusal = [&](const Replanning& wanted) {
    return Refusal(Replan(plan.source, plan.map, wanted));
  };
  EXPECT_THAT(refusal(For(1)), HasSubstr("too many for 1 pserver"));
  EXPECT_THAT(refusal({}), HasSubstr("at least 1 pserver"));
  EXPECT_THAT(refusal({{"a:1", "a:1"}}), HasSubstr("is a duplicate"));
  EXPECT_THAT(refusal({{"a:1", "b:1"}, 1000}), HasSubstr("--pserver-memory allows 1000"));
  const BlockMap foreign = RealPlan("sgd_v1", 2).map;
  EXPECT_THAT(Refusal(Replan(plan.source, foreign, For(2))), HasSubstr("the map is of model"));
  EXPECT_THAT(Refusal(RebuildPlan(plan.source, foreign)), HasSubstr("another model"));
  BlockMap edited = plan.map;
  edited.loss_reduction = LossReduction::kSum;
  edited.fingerprint = PlanFingerprint(edited);
  EXPECT_THAT(Refusal(RebuildPlan(plan.source, edited)), HasSubstr("the map is of plan"));
}

}  // namespace
}  // namespace blockmap::test
