#include "tests/support/refusal.h"

#include <gtest/gtest.h>

#include "tests/fluid/fluid_plans.h"

namespace blockmap::test {
namespace {

using proto::VarType;
using ::testing::AllOf;
using ::testing::HasSubstr;

std::string RefusalOf(const ProgramPair& programs, const TranspileOptions& options = ForFluid(2)) {
  return Refusal(VerifiedPlan(programs, options));
}

TEST(FluidRefusal, ListsAllThatStockLacksAndTheRemedy) {
  EXPECT_EQ(RefusalOf(FixturePrograms("bfloat16_master_v2")),
            R"(the program cannot run on Paddle 1.8.5, which lacks:
  the ops 'adamw'
  0-d variables (such as 'mean_0.tmp_0')
  pservers for bfloat16 parameters (such as 'b')
  the data type bfloat16 (such as 'b')
build it with Paddle 1.8, or use --target native)");
}

TEST(FluidRefusal, NamesNewerOpsAndMaths) {
  for (const auto& [fixture, reason] : std::vector<std::pair<std::string, std::string>>{
           {"sgd_v3", "the ops 'matmul_v2', 'matmul_v2_grad'"},
           {"orthogonal_v2", "the ops 'diag_v2', 'qr'"},
           {"lazy_adam_v2", "op 'adam' with an epsilon that is scaled"},
           {"float16_master_v2", "op 'adam' with multi_precision"},
           {"lamb_v2", "op 'lamb' with bias correction"},
           {"adadelta_v2", "op 'adadelta' with the step as Paddle 2 computes it"}}) {
    EXPECT_THAT(RefusalOf(FixturePrograms(fixture)), HasSubstr(reason));
  }
}

TEST(FluidRefusal, NamesAttributesThatStockWouldIgnoreOrCannotParse) {
  proto::AttrDesc newer;
  newer.set_name("mu");
  newer.set_type(proto::FLOAT64);
  for (const auto& [attr, reason] : std::vector<std::pair<Attr, std::string>>{
           {StringAttr("regularization_method", "l2_decay"), "a regularizer folded into it"},
           {FloatAttr("rescale_grad", 0.5), "with rescale_grad"},
           {Attr(newer), "the attribute type FLOAT64 ('mu' of op 'momentum')"}}) {
    ProgramPair programs = ModelPrograms({{{"w", {8}, "momentum"}}});
    OpWriting(programs.main, "momentum").SetAttr(attr);
    EXPECT_THAT(RefusalOf(programs), HasSubstr(reason));
  }
}

TEST(FluidRefusal, FtrlTakesOnlyDenseGradients) {
  EXPECT_THAT(RefusalOf(ModelPrograms({{{"t", {64, 8}, "ftrl", true}}})),
              HasSubstr("op 'ftrl' on sparse gradients (such as 't@GRAD')"));
}

TEST(FluidRefusal, ADistributedTableMustBeFloat32) {
  EXPECT_THAT(RefusalOf(WithType(VarType::FP64, FixturePrograms("dense_distributed_table"))),
              HasSubstr("table 'table' is distributed and float64"));
}

TEST(FluidRefusal, ABlockMustFitOneMessage) {
  const ProgramPair programs = ModelPrograms({{{"w", {1 << 20, 512}}}});
  EXPECT_THAT(RefusalOf(programs, ForFluid(1)),
              AllOf(HasSubstr("block 'w' has 2.0 GiB"), HasSubstr("use more pservers")));
  EXPECT_TRUE(VerifiedPlan(programs, ForFluid(2)).ok());
}

TEST(FluidRefusal, TooManyTrainersGetTheMostThatWouldDo) {
  EXPECT_THAT(RefusalOf(FixturePrograms("sgd_v1"), ForFluid(2, Mode::kSync, 60'000)),
              ::testing::ContainsRegex("use at most [0-9,]+ trainers, or --target native"));
}

TEST(FluidRefusal, ANewerProgramOfOldOpsOnlyWarns) {
  ProgramPair programs = ModelPrograms({{{"w", {8}}}});
  programs.main.header.mutable_version()->set_version(2'003'000);
  EXPECT_THAT(VerifiedPlan(programs, ForFluid(1)).value().map.warnings,
              ::testing::Contains(HasSubstr("Paddle 2 or later wrote the program")));
}

}  // namespace
}  // namespace blockmap::test
