#include "transpiler/passes/passes.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "plan/program/print.h"
#include "tests/support/models.h"
#include "tests/support/plans.h"

namespace blockmap::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;

Plan PlanOf(const ModelSpec& spec, Mode mode = Mode::kSync) {
  return VerifiedPlan(ModelPrograms(spec), SmallBlocks(2, mode)).value();
}

const Op& Writer(const Program& program, const std::string& type, const std::string& out = "") {
  for (const Op& op : program.top().ops) {
    if (op.type == type && (out.empty() || op.Output("Out") == out)) return op;
  }
  throw std::out_of_range("no op " + type + " writes " + out);
}

const ParameterSpec kDense = {"w", {64, 64}};

TEST(Trainer, PushesEachGradientAtOnceAndNeverHoldsATable) {
  const Plan plan = PlanOf({{kDense, {.name = "t", .shape = {512, 8}, .is_table = true}}});
  EXPECT_EQ(Listing(plan.trainers[0].main), R"(
blockmap_pull_rows(ids) -> t@blockmap.rows, t@blockmap.row_ids, t@blockmap.ids0
mul(x, w) -> w.term
lookup_table(t@blockmap.ids0, t@blockmap.rows) -> t.term
sum(w.term, t.term) -> cost
mean(cost) -> loss
fill_constant() -> loss@GRAD
mean_grad(loss@GRAD) -> cost@GRAD
mul_grad(x, w, cost@GRAD) -> w@GRAD
blockmap_push(w@GRAD)
lookup_table_grad(t@blockmap.ids0, t@blockmap.rows, cost@GRAD) -> t@GRAD
blockmap_push_rows(t@GRAD, t@blockmap.row_ids)
blockmap_pull() -> w
)");
  EXPECT_EQ(Listing(plan.trainers[0].startup), "\nblockmap_pull() -> w\n");
  EXPECT_THAT(ProgramText(plan.trainers[0].main), ::testing::Not(HasSubstr("[512, 8]")));
}

TEST(Trainer, APushWaitsForTheLastReaderOfTheOldValue) {
  ProgramPair programs = ModelPrograms({{kDense}});
  std::vector<Op>& ops = programs.main.top().ops;
  ops.insert(ops.end() - 1, {"mul", {{"X", {"x"}}, {"Y", {"w"}}}, {{"Out", {"before"}}}});
  ops.push_back({"mul", {{"X", {"x"}}, {"Y", {"w"}}}, {{"Out", {"after"}}}});
  EXPECT_THAT(Listing(VerifiedPlan(programs, SmallBlocks(2)).value().trainers[0].main),
              ::testing::EndsWith(R"(
mul(x, w) -> before
blockmap_push(w@GRAD)
blockmap_pull() -> w
mul(x, w) -> after
)"));
}

TEST(Trainer, ComputesAllIdsFirstAndPinsPaddingRows) {
  const Program trainer = RealPlan("table_looked_up_twice", 2).trainers[0].main;
  EXPECT_THAT(Listing(trainer), ::testing::StartsWith(R"(
scale(other_ids) -> scale_0.tmp_0
blockmap_pull_rows(ids, scale_0.tmp_0) -> )"));
  EXPECT_EQ(Writer(trainer, kPullRowsOp).GetInts("pinned_rows"), (Shape{0, 7}));
  EXPECT_EQ(Writer(trainer, "lookup_table", "embedding_0.tmp_0").GetInt("padding_idx"), 0);
  EXPECT_EQ(Writer(trainer, "lookup_table", "embedding_1.tmp_0").GetInt("padding_idx"), 1);
}

TEST(Trainer, PushesARateThatIsFed) {
  const Plan plan = RealPlan("fed_rate", 2);
  EXPECT_EQ(Listing(plan.trainers[0].main, "rate"), "\nblockmap_push_scalars(rate)\n");
  EXPECT_EQ(Listing(plan.pservers[1].main, "scalars"), "\nblockmap_receive_scalars() -> rate\n");
}

TEST(Pserver, AGlobalNormIsOneTotalOverAllBlocks) {
  const Plan plan = PlanOf({.parameters = {{.name = "w", .shape = {64, 64}, .decays = true}},
                            .clip = Clip::kByGlobalNorm,
                            .scheduled = true});
  EXPECT_EQ(Listing(plan.pservers[1].main), R"(
blockmap_receive() -> w@GRAD.block1
blockmap_reduce(w@GRAD.block1) -> squared_norm
blockmap_totals() -> squared_norm
increment(step) -> step
elementwise_div(learning_rate, step) -> rate
rsqrt(squared_norm) -> factor
elementwise_mul(w@GRAD.block1, factor) -> w.clipped.block1
scale(w.block1) -> w.decay.block1
sum(w.clipped.block1, w.decay.block1) -> w.decayed.block1
sgd(w.block1, w.decayed.block1, rate) -> w.block1
blockmap_serve(w.block1)
)");
  EXPECT_EQ(Writer(plan.pservers[1].main, kTotalsOp).GetInt("participants"), 2);
}

TEST(Pserver, InAsyncModeTheTrainerSendsTheNorm) {
  const Plan plan = PlanOf({{kDense}, Clip::kByGlobalNorm}, Mode::kAsync);
  EXPECT_EQ(Listing(plan.trainers[0].main, "squared_norm"), R"(
blockmap_reduce(w@GRAD) -> squared_norm
blockmap_push_scalars(squared_norm)
)");
  EXPECT_EQ(Listing(plan.pservers[1].main, "squared_norm"), R"(
blockmap_receive_scalars() -> squared_norm
rsqrt(squared_norm) -> factor
)");
}

TEST(Pserver, LambIsCutAtItsNorms) {
  const Program main = PlanOf({{{"w", {64, 64}, "lamb"}}}).pservers[0].main;
  EXPECT_EQ(Listing(main, "Norm"), R"(
blockmap_reduce(w.block0) -> w@blockmap.ParamSquaredNorm0
blockmap_reduce(w@blockmap.direction0.block0) -> w@blockmap.GradSquaredNorm0
blockmap_totals() -> w@blockmap.ParamSquaredNorm0, w@blockmap.GradSquaredNorm0
blockmap_lamb_apply(w@blockmap.direction0.block0, w.block0, learning_rate, )"
                                   "w@blockmap.ParamSquaredNorm0, w@blockmap.GradSquaredNorm0) -> "
                                   "w.block0\n");
}

TEST(Pserver, BetaPowersAdvanceOnceAndBeforeASparseAdam) {
  const std::string advance = "scale.w.Beta1Pow. -> w.Beta1Pow\n";
  const Plan dense = PlanOf({{{"w", {64, 64}, "adam"}}});
  EXPECT_THAT(Listing(dense.pservers[0].main, "Beta1Pow"),
              ::testing::MatchesRegex("\nadam[^\n]*\n" + advance));
  const Plan sparse = PlanOf({{{"w", {4096, 8}, "adam", /*is_table=*/true}}});
  EXPECT_THAT(Listing(sparse.pservers[0].main, "Beta1Pow"),
              ::testing::MatchesRegex("\n" + advance + "(adam[^\n]*\n){2,}"));
}

TEST(Pserver, TheErasMathsIsSpelledOut) {
  const auto flag = [](const char* fixture, const char* type, const char* name) {
    const Op op = Writer(RealPlan(fixture, 2).pservers[1].main, type);
    EXPECT_NE(op.FindAttr(name), nullptr) << fixture;
    return op.GetBool(name);
  };
  EXPECT_FALSE(flag("ema", "adam", "blockmap_scale_epsilon"));
  EXPECT_TRUE(flag("ema_v2", "adam", "blockmap_scale_epsilon"));
  EXPECT_FALSE(flag("lamb", kLambDirectionOp, "blockmap_bias_correction"));
  EXPECT_TRUE(flag("lamb_v2", kLambDirectionOp, "blockmap_bias_correction"));
  EXPECT_FALSE(flag("adadelta_v2", "adadelta", "blockmap_step_from_new_average"));
}

TEST(Pserver, LarsNeedsADecayToAdaptFromPaddle2On) {
  for (const auto& [version, needs_decay] : {std::pair{1'008'005, false}, {2'000'000, true}}) {
    ProgramPair programs = ModelPrograms({{{"w", {64, 64}, "lars_momentum"}}});
    programs.main.header.mutable_version()->set_version(version);
    const Plan plan = VerifiedPlan(programs, SmallBlocks(2)).value();
    const Op& lars = Writer(plan.pservers[1].main, "lars_momentum");
    EXPECT_EQ(lars.GetBool("blockmap_adapt_only_with_decay", !needs_decay), needs_decay) << version;
  }
}

TEST(Trainer, TheErasPositiveWeightIsSpelledOut) {
  const auto stated = [](int64_t version) {
    Program program = EmptyProgramLike({});
    program.header.mutable_version()->set_version(version);
    program.top().ops = {{"sigmoid_cross_entropy_with_logits", {{"pos_weight", {"weights"}}}}};
    StateLossMaths(program);
    return program.top().ops[0];
  };
  EXPECT_FALSE(stated(2'006'002).GetBool("blockmap_weighs_softplus", true));
  EXPECT_TRUE(stated(3'000'000).GetBool("blockmap_weighs_softplus"));
  EXPECT_TRUE(stated(0).attrs.empty());
}

TEST(Pserver, ACounterThatBothSidesReadAdvancesOnBoth) {
  const Plan plan = RealPlan("step_counter_in_forward", 2);
  for (const ProgramPair& each : {plan.trainers[0], plan.pservers[0], plan.pservers[1]}) {
    EXPECT_EQ(Listing(each.main, "increment"),
              "\nincrement(@LR_DECAY_COUNTER@) -> @LR_DECAY_COUNTER@\n");
  }
}

TEST(Pserver, AnUpdateInAConditionalBlockStaysInOnePlace) {
  const Plan plan = RealPlan("lookahead", 2);
  EXPECT_EQ(plan.map.PserverElements(), (Shape{21'121, 0}));
  EXPECT_THAT(Listing(plan.pservers[0].main), HasSubstr("conditional_block"));
  EXPECT_EQ(Listing(plan.pservers[1].main), "\n");
  EXPECT_THAT(ProgramText(plan.trainers[0].main), ::testing::Not(HasSubstr("sgd")));
}

TEST(Pserver, GradientMergeIsSplitLikeAnyUpdate) {
  const Plan plan = RealPlan("gradient_merge_v2", 2);
  EXPECT_EQ(plan.map.PserverElements(), (Shape{10'561, 10'560}));
  EXPECT_THAT(Listing(plan.pservers[1].main),
              HasSubstr("sgd(w@GRAD@GradientMerge.block1, learning_rate_0, w.block1) -> w.block1"));
  EXPECT_THAT(ProgramText(plan.trainers[0].main), ::testing::Not(HasSubstr("sgd")));
}

TEST(Pserver, AModelAverageCountsOnceOnEachOwner) {
  for (const ProgramPair& pserver : RealPlan("model_average", 3).pservers) {
    EXPECT_THAT(Listing(pserver.main, " w_num_updates_0"),
                ::testing::MatchesRegex("\naverage_accumulates[^\n]*w_sum_1_0.block[^\n]*\n"));
  }
}

TEST(Pserver, AMaskThatTrainersReadTooStaysWhole) {
  ProgramPair programs = ModelPrograms({{kDense}});
  const Var mask = TensorVar("mask", proto::VarType::FP32, kDense.shape).WithPersistable(true);
  for (Program* each : {&programs.main, &programs.startup}) each->top().vars.push_back(mask);
  programs.startup.top().ops.push_back({"fill_constant", {}, {{"Out", {"mask"}}}});
  programs.main.top().ops.push_back(
      {"elementwise_mul", {{"X", {"w"}}, {"Y", {"mask"}}}, {{"Out", {"w"}}}});
  EXPECT_EQ(Listing(VerifiedPlan(programs, SmallBlocks(2)).value().pservers[1].main, "mask"),
            "\nelementwise_mul(w.block1, mask.block1) -> w.block1\n");

  programs.main.top().ops[0].SetInputs("Mask", {"mask"});
  const Plan plan = VerifiedPlan(programs, SmallBlocks(2)).value();
  EXPECT_EQ(plan.map.variables[0].whole_reason, "its update uses 'mask', as trainers do");
  for (const ProgramPair& each : {plan.trainers[0], plan.pservers[0]}) {
    EXPECT_EQ(Listing(each.startup, "mask"), "\nfill_constant() -> mask\n");
  }
}

TEST(Startup, EachBlockStartsWithItsOwnParametersValue) {
  const Plan plan =
      VerifiedPlan(ModelPrograms({{
                       {.name = "emb", .shape = {64, 64}, .initial_value = 1},
                       {.name = "emb.w_0", .shape = {64, 64}, .initial_value = 2},
                   }}),
                   {.pservers = "2", .policy = Policy::kRoundRobin, .min_block_elements = 1024})
          .value();
  const Program& startup = plan.pservers[1].startup;
  EXPECT_EQ(OpText(Writer(startup, "fill_constant", "emb.block1")),
            "fill_constant() -> (Out=emb.block1) {shape=[32, 64], value=1}");
  EXPECT_EQ(OpText(Writer(startup, "fill_constant", "emb.w_0.block1")),
            "fill_constant() -> (Out=emb.w_0.block1) {shape=[32, 64], value=2}");
}

TEST(Startup, ABlockGetsItsRangeOfRandomOrGivenValues) {
  EXPECT_THAT(OpText(Writer(PlanOf({{kDense}}).pservers[1].startup, "uniform_random")),
              ContainsRegex("shape=.32, 64.*blockmap_variable=w, blockmap_offset=2048"));

  const Plan plan = RealPlan("numpy_initializer", 3);
  ASSERT_EQ(plan.map.variables.back().blocks.size(), 3);
  for (const Block& block : plan.map.variables.back().blocks) {
    const auto& values = Writer(plan.pservers[block.pserver].startup, "assign_value", block.name)
                             .FindAttr("fp32_values")
                             ->floats();
    ASSERT_EQ(values.size(), block.size_elements);
    EXPECT_EQ(values[0], block.offset_elements);
  }
}

}  // namespace
}  // namespace blockmap::test
