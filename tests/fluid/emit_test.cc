// What the programs for stock Paddle hold. .ci/train_on_fluid shows that it trains them rightly.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "plan/program/print.h"
#include "tests/fluid/fluid_plans.h"
#include "tests/support/random_models.h"
#include "transpiler/fluid/stock_ops.h"

namespace blockmap::test {
namespace {

using proto::VarType;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

const ParameterSpec kWeight = {"w", {64, 64}};
const ParameterSpec kTable = {.name = "t", .shape = {512, 8}, .is_table = true};

TEST(FluidTrainer, SendsEachGradientAtOnceAndNeverHoldsATable) {
  Plan plan = FluidPlan(ModelSpec{{kWeight, kTable}});
  EXPECT_EQ(Brief(plan.trainers[1].main.top()), R"(
mul(x, w) -> w.term
distributed_lookup_table(ids, t) -> t.term
sum(w.term, t.term) -> cost
mean(cost) -> loss
fill_constant() -> loss@GRAD
mean_grad(loss@GRAD) -> cost@GRAD
mul_grad(x, w, cost@GRAD) -> w@GRAD
split_byref(w@GRAD) -> w@GRAD.block0~trainer_1, w@GRAD.block1~trainer_1
send(w@GRAD.block0~trainer_1, w@GRAD.block1~trainer_1)
lookup_table_grad(ids, t, cost@GRAD) -> t@GRAD
split_selected_rows(t@GRAD) -> t@GRAD.block0~trainer_1, t@GRAD.block1~trainer_1
send(t@GRAD.block0~trainer_1, t@GRAD.block1~trainer_1)
send_barrier()
recv() -> w.block0, w.block1
fetch_barrier()
concat(w.block0, w.block1) -> w
)");
  EXPECT_EQ(Listing(plan.trainers[1].startup), R"(
fake_init() -> t
recv() -> w.block0, w.block1
fetch_barrier()
concat(w.block0, w.block1) -> w
)");
}

TEST(FluidTrainer, WaitsByATokenWhereItFetchesNothingElse) {
  EXPECT_THAT(Brief(FluidPlan(ModelSpec{{kTable}}).trainers[0].main.top()), ::testing::EndsWith(R"(
fill_constant() -> step~of_trainer_0
send(step~of_trainer_0, step~of_trainer_0)
send_barrier()
recv() -> step~of_trainer_0
recv() -> step~of_trainer_0
fetch_barrier()
)"));
}

TEST(FluidTrainer, NeverWaitsForAnIdlePserver) {
  Plan plan = FluidPlan(ModelSpec{{{"b", {8}}}}, ForFluid(3));
  EXPECT_THAT(OpWriting(plan.trainers[0].main, "send_barrier").GetStrings("endpoints"),
              ElementsAre("127.0.0.1:6170"));
  EXPECT_THAT(Serve(plan, 2).SubBlocks(), ElementsAre(1)) << "stock needs one block";
  EXPECT_EQ(Listing(plan.pservers[2].main.blocks[1]), "\n");
}

TEST(FluidTrainer, AFedRateComesFromTheFirstTrainerOnlyInSyncMode) {
  const std::string sends =
      "\nassign(rate) -> rate~trainer_0\nsend(rate~trainer_0, rate~trainer_0)\n";
  const Plan sync = FluidPlan("fed_rate");
  EXPECT_EQ(Brief(sync.trainers[0].main.top(), "rate"), sends);
  EXPECT_EQ(Brief(sync.trainers[1].main.top(), "rate"), "\n");
  EXPECT_THAT(Brief(FluidPlan("fed_rate", ForFluid(2, Mode::kAsync)).trainers[1].main.top()),
              HasSubstr("send(rate~trainer_1, rate~trainer_1)"));
}

TEST(FluidTrainer, IdsOfRankThreeAreFetchedAsAColumn) {
  ProgramPair programs = ModelPrograms({{kTable}});
  for (Var& var : programs.main.top().vars) {
    if (var.name == "ids") var = var.WithShape(Shape{-1, 5, 1});
  }
  Plan plan = VerifiedPlan(programs, ForFluid(2)).value();
  Program& trainer = plan.trainers[0].main;
  const std::string column = OpWriting(trainer, "distributed_lookup_table").Input("Ids");
  EXPECT_THAT(OpWriting(trainer, "reshape", column).GetInts("shape"), ElementsAre(-1, 1));
  const std::string shaped = OpWriting(trainer, "elementwise_add", "t.term").Input("Y");
  EXPECT_THAT(OpWriting(trainer, "reshape", shaped).GetInts("shape"), ElementsAre(-1, 5, 8));
}

TEST(FluidTrainer, ADistributedTablesDenseGradientBecomesRows) {
  Plan plan = FluidPlan("dense_distributed_table");
  EXPECT_TRUE(OpWriting(plan.trainers[0].main, "lookup_table_grad").GetBool("is_sparse"));
  EXPECT_THAT(OpWriting(plan.pservers[0].main, "sum", "table@GRAD.block0").Inputs("X").front(),
              HasSubstr("zeros"))
      << "the optimizer must still see a dense gradient";
}

TEST(FluidPserver, AveragesBeforeItDecaysAndUpdates) {
  const Plan plan = FluidPlan(ModelSpec{{{.name = "w", .shape = {64, 64}, .decays = true}}});
  EXPECT_EQ(Brief(plan.pservers[1].main.blocks[1]), R"(
sum(w@GRAD.block1~trainer_0, w@GRAD.block1~trainer_1) -> w@GRAD.block1
scale(w@GRAD.block1) -> w@GRAD.block1
scale(w.block1) -> w.decay.block1
sum(w@GRAD.block1, w.decay.block1) -> w.decayed.block1
sgd(w.block1, w.decayed.block1, learning_rate) -> w.block1
)");
}

TEST(FluidPserver, OneTrainerAndOnePserverAreNoSpecialCase) {
  const Plan plan = FluidPlan(ModelSpec{{kWeight}}, ForFluid(1, Mode::kSync, 1));
  EXPECT_EQ(Brief(plan.pservers[0].main.blocks[1]), R"(
sum(w@GRAD~trainer_0) -> w@GRAD
sgd(w, w@GRAD, learning_rate) -> w
)");
}

TEST(FluidPserver, DividesByThreeRatherThanScalingByARoundedThird) {
  Plan plan = FluidPlan(ModelSpec{{kWeight}}, ForFluid(1, Mode::kSync, 3));
  Program& pserver = plan.pservers[0].main;
  const std::string divisor = OpWriting(pserver, "elementwise_div", "w@GRAD").Input("Y");
  EXPECT_EQ(OpWriting(pserver, "fill_constant", divisor).GetString("str_value"), "3");
}

TEST(FluidPserver, ASummedLossIsNotAveraged) {
  EXPECT_THAT(ProgramText(FluidPlan("sum_loss").pservers[0].main), Not(HasSubstr("scale(")));
}

TEST(FluidPserver, AScheduleRunsOnceAheadOfTheOptimizers) {
  Plan plan = FluidPlan(ModelSpec{.parameters = {kWeight}, .scheduled = true}, ForFluid(1));
  std::string phases;
  for (const int index : Serve(plan, 0).SubBlocks()) {
    const OpBlock& block = plan.pservers[0].main.blocks[index];
    absl::StrAppend(&phases, "parent ", block.header.parent_idx(), ":");
    for (const Op& op : block.ops) absl::StrAppend(&phases, " ", op.type);
    phases += "\n";
  }
  EXPECT_EQ(phases, "parent 0: increment elementwise_div\nparent 0: sum scale\nparent 1: sgd\n");
}

TEST(FluidPserver, AnAsyncStepRunsOnTheTrainersToken) {
  Plan plan = FluidPlan(ModelSpec{{kWeight}}, ForFluid(1, Mode::kAsync, 1));
  EXPECT_THAT(Serve(plan, 0).GetStrings("grad_to_block_id"),
              ElementsAre("w@GRAD@blockmap.trainer_0:1", "step@blockmap.of_trainer_0:2"));
  EXPECT_EQ(Brief(plan.pservers[0].main.blocks[2]), R"(
sum(w@GRAD~trainer_0~kept) -> w@GRAD
sgd(w, w@GRAD, learning_rate) -> w
)");
  EXPECT_EQ(Listing(plan.trainers[0].main, "barrier"), "\n");
}

TEST(FluidPserver, NamesThatStockWouldTakeApartTravelUnderAHash) {
  Plan plan = FluidPlan(ModelSpec{{{"w:0", {8}}, {"a@PIECE", {8}}}}, ForFluid(1, Mode::kAsync));
  ASSERT_EQ(Serve(plan, 0).Inputs("X").size(), 6);
  for (const std::string& name : Serve(plan, 0).Inputs("X")) {
    EXPECT_THAT(name, Not(::testing::ContainsRegex(":|@PIECE")));
  }
}

TEST(FluidPserver, ABlockWithoutRowsStillTakesItsStep) {
  ProgramPair programs = ModelPrograms({{{"t", {512, 8}, "adam", true}}});
  Plan eager = VerifiedPlan(programs, ForFluid(2)).value();
  EXPECT_THAT(OpWriting(eager.pservers[0].main, "sum").Inputs("X").front(), HasSubstr("zero_row"));

  // To lazy Adam a row of zeros is not nothing, so only its beta powers advance.
  OpWriting(programs.main, "adam").SetAttr(BoolAttr("lazy_mode", true));
  Plan lazy = VerifiedPlan(programs, ForFluid(2)).value();
  Program& pserver = lazy.pservers[0].main;
  EXPECT_THAT(ProgramText(pserver), Not(HasSubstr("zero_row")));
  EXPECT_EQ(OpWriting(pserver, "scale", "t.Beta1Pow").Input("X"),
            OpWriting(pserver, "adam").Input("Beta1Pow"));
}

TEST(FluidLayout, WhatAReductionSpansStaysOnOnePserver) {
  const ParameterSpec other = {"v", {64, 64}};
  EXPECT_EQ(Layout(FluidPlan(ModelSpec{{kWeight, other}, Clip::kByGlobalNorm}).map),
            "\nw: 0+4096@0\nv: 0+4096@0\n");
  EXPECT_EQ(Layout(FluidPlan(ModelSpec{{kWeight, other}, Clip::kByNorm}).map),
            "\nw: 0+4096@0\nv: 0+4096@1\n");
  for (const std::string optimizer : {"lamb", "lars_momentum"}) {
    const BlockMap map = FluidPlan(ModelSpec{{{"w", {64, 64}, optimizer}}}).map;
    EXPECT_THAT(map.variables[0].whole_reason, HasSubstr(optimizer));
  }
}

TEST(FluidLayout, Float64IsSplitByCopyAndItsTablesStayWhole) {
  Plan plan = VerifiedPlan(WithType(VarType::FP64, ModelPrograms({{{"w", {512, 64}}, kTable}})),
                           ForFluid(2))
                  .value();
  EXPECT_EQ(OpWriting(plan.trainers[0].main, "split").Input("X"), "w@GRAD");
  const Variable& table = plan.map.variables[1];
  EXPECT_EQ(table.blocks.size(), 1);
  EXPECT_THAT(table.pulled_whole_reason, HasSubstr("float32 only"));
}

TEST(FluidStartup, BlocksOfASeededVariableDrawDifferentValues) {
  ProgramPair programs = FixturePrograms("sgd_v1");
  for (const char* name : {"w", "out_w"}) {
    OpWriting(programs.startup, "uniform_random", name).SetAttr(IntAttr("seed", 7));
  }
  Plan plan = VerifiedPlan(programs, ForFluid(2)).value();
  const auto seed = [&](int pserver, const char* name) {
    return OpWriting(plan.pservers[pserver].startup, "uniform_random", name).GetInt("seed");
  };
  EXPECT_EQ((std::set<int64_t>{0, seed(0, "w.block0"), seed(1, "w.block1")}.size()), 3);
  EXPECT_EQ(seed(1, "out_w"), 7) << "a whole variable starts as in one process";
}

void ExpectOnlyWhatStockKnows(const Plan& plan) {
  ForEachProgram(plan, [](const std::string& stem, const Program& program) {
    for (const OpBlock& block : program.blocks) {
      for (const Op& op : block.ops) {
        EXPECT_TRUE(fluid::IsStockOp(op.type)) << stem << " has " << op.type;
        for (const Attr& attr : op.attrs) {
          EXPECT_TRUE(attr->type() <= proto::LONGS && !attr->name().starts_with("blockmap"))
              << stem << " has " << attr->name() << " in " << op.type;
        }
      }
    }
  });
}

TEST(FluidProperties, EveryPaddle18FixtureThatTheNativeTargetTakesIsTaken) {
  int checked = 0;
  for (const std::string& fixture : FixtureNames()) {
    const ProgramPair programs = FixturePrograms(fixture);
    if (fixture.ends_with("_v2") || fixture.ends_with("_v3") ||
        !VerifiedPlan(programs, SmallBlocks(1)).ok()) {
      continue;
    }
    for (const TranspileOptions& options :
         {ForFluid(1, Mode::kSync, 1), ForFluid(3, Mode::kSync, 3), ForFluid(3, Mode::kAsync)}) {
      SCOPED_TRACE(fixture);
      const absl::StatusOr<Plan> plan = VerifiedPlan(programs, options);
      if (fixture == "masked_mean_loss" && options.trainers > 1 && !plan.ok()) {
        EXPECT_THAT(plan.status().message(), HasSubstr("cannot share its counts"));
        continue;
      }
      ASSERT_TRUE(plan.ok()) << plan.status();
      ExpectOnlyWhatStockKnows(*plan);
    }
    ++checked;
  }
  EXPECT_GT(checked, 25);
}

TEST(FluidProperties, AnyModelAndLayoutVerifiesAndIsReproducible) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    ModelSpec spec = RandomModel(dice);
    for (ParameterSpec& parameter : spec.parameters) {
      if (parameter.optimizer == "mystery") parameter.optimizer = "dpsgd";
      // So that no block is past the size of a message.
      if (parameter.shape.size() == 3) parameter.shape[0] = 1 + parameter.shape[0] % 4096;
    }
    TranspileOptions options = RandomOptions(dice);
    options.target = Target::kFluid18;
    const absl::StatusOr<Plan> plan = VerifiedPlan(ModelPrograms(spec), options);
    ASSERT_TRUE(plan.ok()) << plan.status();
    ASSERT_EQ(std::ssize(plan->trainers), options.trainers);
    ExpectOnlyWhatStockKnows(*plan);
    ASSERT_TRUE(AllBytes(*plan) == AllBytes(FluidPlan(spec, options)));
  }
}

}  // namespace
}  // namespace blockmap::test
