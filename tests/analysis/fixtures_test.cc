// What becomes of each program that Paddle wrote for us.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/one_of.h"
#include "plan/program/dataflow.h"
#include "tests/support/models.h"
#include "tests/support/plans.h"
#include "tests/support/refusal.h"

namespace blockmap::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;

// The refusal; or what a user would not take for granted of the plan, with "; " between the facts.
std::string Outcome(const ProgramPair& programs, const TranspileOptions& options) {
  const absl::StatusOr<Plan> plan = VerifiedPlan(programs, options);
  if (!plan.ok()) return "refused: " + Refusal(plan);
  std::vector<std::string> facts;
  for (const Variable& v : plan->map.variables) {
    if (v.elements() < 2 * options.min_block_elements) continue;
    facts.push_back(absl::StrCat(
        v.frozen() ? "frozen " : "", v.name,
        v.blocks.size() > 1 ? " split" : " whole as " + v.whole_reason,
        v.pull_rows ? " and remote" : "",
        v.pulled_whole_reason.empty() ? "" : " and pulled whole as " + v.pulled_whole_reason));
  }
  if (plan->map.loss_reduction == LossReduction::kSum) facts.emplace_back("summed");
  for (const std::string& warning : plan->map.warnings) facts.push_back("warning: " + warning);
  return absl::StrJoin(facts, "; ");
}

// Patterns for the outcome on three pservers.
const std::map<std::string, std::string>& Expected() {
  // Without its call stack, a constant rate of Paddle 2 looks like a scheduler's.
  const std::string rate =
      "; warning: learning rate 'learning_rate_0' may belong to an LRSch[^;]*;"
      "[^;]*";
  const std::string remote = "table split and remote";
  const std::string unclear = "refused: cannot tell whether the loss .*";
  static const std::map<std::string, std::string> kExpected = {
      {"adadelta_v2", "w split" + rate},
      {"bfloat16_master_v2", "w_fp32_master_0 split" + rate},
      {"clip_by_norm", "w split"},
      {"constant_rate_v2", "w split"},
      {"dense_distributed_table", remote},
      {"dpsgd", "w whole as op 'dpsgd' of its update is not known to act per element"},
      {"ema", "w split"},
      {"ema_thres_steps", "w split"},
      {"ema_v2", "w split" + rate},
      {"every_state", ""},
      {"fed_rate", "w split; warning: the update reads 'rate', .* fed from outside the graph.*"},
      {"float16_master_v2", "w_fp32_master_0 split" + rate},
      {"frozen_and_unused", "w split"},
      {"frozen_distributed_table", "frozen " + remote},
      {"gan", "refused: op 26 'mul' reads 'judge_w' .* two rounds .*"},
      {"global_norm_sparse_l2", remote + "; w split"},
      {"gradient_merge_v2", "w split" + rate},
      {"ids_from_argmax",
       "table split and pulled whole as its ids .* depend on parameters; w split"},
      {"inference", "refused: .* an inference model .*"},
      {"lamb", "w split"},
      {"lamb_v2", "w split" + rate},
      {"lars", "w split"},
      {"lazy_adam_v2", remote + rate},
      {"line", ""},
      {"lookahead", "w whole as op 'conditional_block' ties it to 'b'"},
      {"lookup_in_rnn", "table split"},
      {"loss_scaling", "refused: .*'loss_scaling_0'.*dynamic loss scaling.*"},
      {"loss_scaling_v2", "w split" + rate},
      {"lr_scheduler_v2", "w split; warning: .* belongs to an LRScheduler.* stays at 0.1 .*"},
      {"masked_mean_loss", "w split"},
      {"model_average", "w split; warning: op 'batch_norm' sees each trainer's share .*"},
      {"numpy_initializer", "w split"},
      {"orthogonal_v2", "w whole as op 'transpose2' initialises it as a whole" + rate},
      {"penalty_loss", "w split"},
      {"piecewise_decay", "w split"},
      {"scalar_parameter_v2", "w split" + rate},
      {"sgd_v1", "w split"},
      {"sgd_v2", "w split" + rate},
      {"sgd_v3", "w split" + rate},
      {"sparse_embedding_v2",
       remote + rate + "; warning: the sparse_embedding 'table' trains with .* 'sgd'.*"},
      {"sqrt_mean_loss", unclear + "op 'sqrt', which is not linear.*"},
      {"step_counter_in_forward", "w split"},
      {"stock_trainer", "refused: the main program is already transpiled .it has op 'send'.*"},
      {"sum_loss", "w split; summed"},
      {"table_looked_up_twice", remote},
      {"tied_table", "table split"},
      {"two_optimizers", remote + "; w split"},
      {"warmup", "w split"},
      {"weight_norm", "w_v whole as op 'reshape' initialises it as a whole"},
  };
  return kExpected;
}

TEST(Fixtures, EachGivesItsPlanWarningOrRefusal) {
  ASSERT_EQ(FixtureNames().size(), Expected().size());
  for (const std::string& name : FixtureNames()) {
    const ProgramPair programs = FixturePrograms(name);
    EXPECT_THAT(Outcome(programs, SmallBlocks(3)), MatchesRegex(Expected().at(name))) << name;
    const bool needs_norm_of_weights = name.starts_with("lamb") || name == "lars";
    EXPECT_THAT(Outcome(programs, SmallBlocks(3, Mode::kAsync)),
                MatchesRegex(needs_norm_of_weights ? "w whole as .* async pservers cannot share.*"
                                                   : Expected().at(name)))
        << name << ", async";
  }
}

void ForEachPlannable(const std::function<void(const ProgramPair&, const Plan&)>& check) {
  for (const auto& [name, expected] : Expected()) {
    SCOPED_TRACE(name);
    if (!expected.starts_with("refused")) check(FixturePrograms(name), RealPlan(name, 3));
  }
}

// Paddle 0.12 wrote neither roles nor a version.
TEST(Fixtures, DivideInTheSameWayWithoutOpRoles) {
  ForEachPlannable([](ProgramPair programs, const Plan& with_roles) {
    for (Program* program : {&programs.main, &programs.startup}) {
      program->header.Clear();
      for (OpBlock& block : program->blocks) {
        for (Op& op : block.ops) {
          std::erase_if(op.attrs, [](const Attr& a) { return a->name().starts_with("op_role"); });
        }
      }
    }
    const absl::StatusOr<Plan> plan = VerifiedPlan(programs, SmallBlocks(3));
    ASSERT_TRUE(plan.ok()) << plan.status();
    EXPECT_EQ(plan->map.variables, with_roles.map.variables);
    EXPECT_EQ(plan->map.loss_reduction, with_roles.map.loss_reduction);
    EXPECT_EQ(Listing(plan->trainers[0].main), Listing(with_roles.trainers[0].main));
    EXPECT_EQ(Listing(plan->pservers[0].main), Listing(with_roles.pservers[0].main));
  });
}

TEST(Fixtures, WhateverTheProgramComputesThePlanComputes) {
  ForEachPlannable([](const ProgramPair& programs, const Plan&) {
    const Plan plan = VerifiedPlan(programs, SmallBlocks(1)).value();
    for (const auto part : {&ProgramPair::main, &ProgramPair::startup}) {
      const Dataflow original(programs.*part);
      const Dataflow trainer(plan.trainers[0].*part);
      const Dataflow pserver(plan.pservers[0].*part);
      const auto writers = [](const Dataflow& flow, absl::string_view name) {
        return flow.Find(name) == Dataflow::kNone ? 0 : flow.writers(flow.Find(name)).size();
      };
      for (int var = 0; var < original.var_count(); ++var) {
        const absl::string_view name = original.name(var);
        if (original.writers(var).empty()) continue;
        const Op& writer = (programs.*part).top().ops[original.LastWriter(var)];
        const bool joins_a_total = writer.type == "reduce_sum" && writers(trainer, name) == 0;
        const bool is_flattened = writer.type == "conditional_block" &&
                                  writer.Output("Scope") == name && writers(pserver, name) == 0;
        const bool tells_overflow =
            IsOneOf(writer.type, {"check_finite_and_unscale", "memcpy"}) && original.scalar(var);
        if (joins_a_total || is_flattened || tells_overflow) continue;
        EXPECT_GE(writers(trainer, name) + writers(pserver, name), original.writers(var).size())
            << name;
      }
    }
  });
}

TEST(Fixtures, PersistablesHaveTheirClass) {
  const auto class_of = [](const std::string& fixture, const std::string& name) {
    for (const Persistable& each : RealPlan(fixture, 3).map.persistables) {
      if (each.name == name) return absl::StrCat(Name(each.kind), " ", each.parameter);
    }
    return std::string("missing");
  };
  EXPECT_EQ(class_of("ema", "w"), "parameter ");
  EXPECT_EQ(class_of("ema", "w_ema_0"), "state w");
  EXPECT_EQ(class_of("ema", "w_beta1_pow_acc_0"), "replicated ");
  EXPECT_EQ(class_of("model_average", "w_sum_1_0"), "state w");
  EXPECT_EQ(class_of("model_average", "w_num_updates_0"), "replicated ");
  EXPECT_EQ(class_of("model_average", "batch_norm_0.w_1"), "trainer ");
  EXPECT_EQ(class_of("gradient_merge_v2", "w@GRAD@GradientMerge"), "state w");
  EXPECT_EQ(class_of("frozen_and_unused", "frozen"), "frozen ");
  EXPECT_EQ(class_of("frozen_and_unused", "unused"), "frozen ");
}

// Kinds of damage that fuzzing found to get past the analysis.
TEST(Persistables, ProgramsThatContradictThemselvesAreRefused) {
  const auto after = [](const std::function<void(OpBlock&, OpBlock&)>& edit) {
    ProgramPair programs = ModelPrograms({{{"w", {64, 64}, "momentum"}}});
    edit(programs.main.top(), programs.startup.top());
    return Outcome(programs, SmallBlocks(2));
  };
  const auto reshape = [](OpBlock& block, const std::string& name, const Shape& shape) {
    Var& var = *std::ranges::find(block.vars, name, &Var::name);
    var = var.WithShape(shape);
  };
  const auto assign = [](const std::string& from, const std::string& to) {
    return Op{"assign", {{"X", {from}}}, {{"Out", {to}}}};
  };
  EXPECT_THAT(after([&](OpBlock& main, OpBlock&) { reshape(main, "w@GRAD", {5}); }),
              HasSubstr("'w' has the shape [64, 64] and its gradient [5]"));
  EXPECT_THAT(after([](OpBlock&, OpBlock& startup) {
                startup.ops[0].SetAttr(LongsAttr("shape", Shape{5}));
              }),
              HasSubstr("its initializer 'uniform_random' makes [5]"));
  EXPECT_THAT(
      after([&](OpBlock&, OpBlock& startup) { startup.ops[0] = assign("w.Velocity", "w"); }),
      HasSubstr("reads 'w.Velocity' before it has a value"));
  EXPECT_THAT(after([&](OpBlock&, OpBlock& startup) {
                startup.vars.push_back(startup.vars[0].WithName("teacher"));
                startup.ops[0].SetOutputs("Out", {"teacher"});
                startup.ops.push_back(assign("teacher", "w"));
              }),
              HasSubstr("together with 'teacher', which only trainers keep"));
  EXPECT_THAT(after([&](OpBlock&, OpBlock& startup) {
                startup.vars.push_back(startup.vars[0].WithName("copy"));
                startup.ops.push_back(assign("w.Velocity", "copy"));
              }),
              HasSubstr("trainers use 'w.Velocity', which the update changes"));
  EXPECT_EQ(after([&](OpBlock& main, OpBlock&) { reshape(main, "learning_rate", {}); }), "w split")
      << "[] and [1] are both a scalar";
}

TEST(Loss, TheFlagSettlesAnUnclearOneAndWarnsOfAClearOne) {
  TranspileOptions options = SmallBlocks(3);
  options.loss_reduction = LossReduction::kSum;
  EXPECT_EQ(Outcome(FixturePrograms("sqrt_mean_loss"), options), "w split; summed");
  EXPECT_THAT(Outcome(FixturePrograms("masked_mean_loss"), options),
              HasSubstr("without --loss-reduction, trainers would equal one process"));
  EXPECT_THAT(Outcome(FixturePrograms("sgd_v1"), options),
              HasSubstr("summed; warning: the loss looks like a mean"));
}

TEST(Tables, ADistributedOneIsNeverPulledWhole) {
  for (const char* fixture : {"ids_from_argmax", "lookup_in_rnn", "tied_table"}) {
    ProgramPair programs = FixturePrograms(fixture);
    for (OpBlock& block : programs.main.blocks) {
      for (Op& op : block.ops) op.SetAttr(BoolAttr("is_distributed", true));
    }
    EXPECT_THAT(Outcome(programs, SmallBlocks(3)),
                ContainsRegex(
                    "^refused: table 'table' is distributed or hashed, .* because .*; look it up"));
  }
}

TEST(Fingerprints, TheModelsIgnoresLayoutAndCallStacksAndThePlansIgnoresAddresses) {
  const auto map_of = [](const ProgramPair& programs, const TranspileOptions& options) {
    return VerifiedPlan(programs, options).value().map;
  };
  ProgramPair programs = FixturePrograms("sgd_v1");
  const BlockMap first = map_of(programs, {.pservers = "2"});
  programs.main.top().ops[0].SetAttr(StringsAttr("op_callstack", std::vector<std::string>{"a.py"}));
  EXPECT_EQ(map_of(programs, {.pservers = "a:1,b:2", .trainers = 9}).fingerprint,
            first.fingerprint);
  for (const TranspileOptions& other :
       {TranspileOptions{.pservers = "3"}, {.pservers = "2", .mode = Mode::kAsync}}) {
    EXPECT_EQ(map_of(programs, other).model_fingerprint, first.model_fingerprint);
    EXPECT_NE(map_of(programs, other).fingerprint, first.fingerprint);
  }
  programs.startup.top().ops[0].SetAttr(FloatAttr("value", 0.25F));
  EXPECT_NE(map_of(programs, {.pservers = "2"}).model_fingerprint, first.model_fingerprint);
}

}  // namespace
}  // namespace blockmap::test
