#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <set>

#include "tests/planning/guided_plans.h"
#include "tests/support/random_models.h"
#include "tests/support/refusal.h"
#include "transpiler/planning/adjust.h"
#include "transpiler/planning/cuts.h"

namespace blockmap::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Replanning : public GuidedPlans, public ::testing::Test {
 protected:
  // One pserver at a time, each step as little and as even as can be expected.
  BlockMap Walk(const ModelSpec& model, BlockMap map, int end,
                const TranspileOptions& options = {}) const {
    for (int count = static_cast<int>(map.pservers.size()); count != end;) {
      const int before = std::exchange(count, count + (count < end ? 1 : -1));
      SCOPED_TRACE(absl::StrCat(before, " to ", count));
      const BlockMap next = Replan(model, map, count, options);
      const Balance balance = BalanceOf(next);
      EXPECT_LE(Moved(map, next), 1.1 * balance.total.elements / std::max(before, count));
      EXPECT_LE(balance.imbalance, 1.01);
      EXPECT_LE(balance.traffic_imbalance, 1.03);
      EXPECT_EQ(Layout(Replan(model, next, count, options)), Layout(next));
      map = next;
    }
    return map;
  }
};

ModelSpec Transformer(int layers) {
  ModelSpec model = {{{"words", {30'522, 768}}}};
  for (int layer = 0; layer < layers; ++layer) {
    for (const Shape& shape : {Shape{768, 2304}, {768, 768}, {768, 3072}, {3072, 768}}) {
      model.parameters.push_back({absl::StrCat("w", model.parameters.size()), shape});
      model.parameters.push_back({absl::StrCat("b", model.parameters.size()), {shape[1]}});
    }
  }
  return model;
}

TEST_F(Replanning, ADenseModelGrowsAndShrinks) {
  const ModelSpec model = Transformer(12);
  const BlockMap grown = Walk(model, Map(model, {.pservers = "8"}), 16);
  EXPECT_LE(BalanceOf(grown).total.blocks,
            2 * BalanceOf(Map(model, {.pservers = "16"})).total.blocks);
  Walk(model, grown, 12);
}

TEST_F(Replanning, TrafficStaysEvenWithAProfile) {
  const ModelSpec model = {{TableOf("t", 10'000'000), TableOf("u", 2000), {"w", {100, 400}}}};
  const TranspileOptions options = {.pservers = "6", .profile = ProfileOf(model, Zipf())};
  const BlockMap map = Walk(model, Walk(model, Map(model, options), 10, options), 7, options);
  EXPECT_THAT(Replan(model, map, 7).warnings, ElementsAre(HasSubstr("give --profile too")));
}

TEST_F(Replanning, WithoutAProfileANewPserverGetsLowIdsToo) {
  const ModelSpec model = {{TableOf("t", 10'000'000)}};
  const BlockMap map = Walk(model, Map(model, {.pservers = "4"}), 8);
  std::vector<double> touched(8);
  for (const Block& block : map.variables[0].blocks) {
    touched[block.pserver] += Touched(Zipf(), block.offset_elements / 16, block.size_elements / 16);
  }
  EXPECT_LE(std::ranges::max(touched), 1.25 * std::reduce(touched.begin(), touched.end()) / 8);
}

TEST_F(Replanning, OneMoreAmongHundredsGetsItsShareAndLittleElseMoves) {
  const ModelSpec model = {{TableOf("t", 40'000'000)}};
  Walk(model, Map(model, {.pservers = "300"}), 301);
}

TEST_F(Replanning, PserversAreKnownByTheirEndpoints) {
  const ModelSpec model = Transformer(2);
  const BlockMap before = Map(model, {.pservers = "a:1,b:1,c:1,d:1"});
  const BlockMap fewer = Map(model, {.pservers = "d:1,a:1,c:1", .previous = Save(before)});
  EXPECT_EQ(Moved(before, fewer), before.PserverElements()[1]);
  EXPECT_EQ(Layout(Map(model, {.pservers = "a:1,x:1,c:1,y:1", .previous = Save(before)})),
            Layout(before));
}

TEST_F(Replanning, WhatAModelGainsFillsTheGapsAndTheRestStays) {
  ModelSpec model = Transformer(3);
  model.parameters.push_back(TableOf("t", 1'000'000));
  const BlockMap before = Map(model, {.pservers = "5"});
  model.parameters.back().shape[0] *= 2;
  model.parameters[1].shape = {768, 4000};
  model.parameters.insert(model.parameters.begin(), {"head", {3000, 1000}});
  BlockMap after = Replan(model, before, 5);
  EXPECT_LE(BalanceOf(after).imbalance, 1.01);
  std::erase_if(after.variables, [](const Variable& each) { return each.name == "w1"; });
  EXPECT_LE(Moved(before, after), BalanceOf(before).total.elements / 200);
}

TEST_F(Replanning, AWholeVariableThatMustMoveGetsRoom) {
  ModelSpec model = {
      {{"a", {900, 1000}, "mystery"}, {"b", {900, 1000}, "mystery"}, {"c", {2200, 1000}}}};
  const BlockMap map = Replan(model, Map(model, {}), 4);
  EXPECT_LE(BalanceOf(map).imbalance, 1.01);
  EXPECT_LE(Moved(Map(model, {}), map), 3'010'000);
}

TEST_F(Replanning, ATableInOneRangeEachShiftsItsRanges) {
  const ModelSpec model = {{TableOf("t", 120'000)}};
  const TranspileOptions fluid = {.pservers = "2", .target = Target::kFluid18};
  EXPECT_EQ(Layout(Replan(model, Map(model, fluid), 3, fluid)),
            "\nt: 0+640000@0 640000+640000@2 1280000+640000@1\n");
}

TEST_F(Replanning, TheMemoryLimitHoldsAndNamesACountThatFits) {
  const ModelSpec model = {{{"w", {12'000, 1000}}}};
  TranspileOptions options = {.pservers = "2", .pserver_memory_bytes = 25'000'000};
  options.previous = Save(Map(model, {.pservers = "3"}));
  EXPECT_THAT(Refusal(VerifiedPlan(ModelPrograms(model), options)), HasSubstr("fit is 4 pservers"));
}

TEST_F(Replanning, ABrokenMapAndRoundRobinAreRefused) {
  const ModelSpec model = {{{"w", {100, 1000}}}};
  BlockMap map = Map(model, {.pservers = "2"});
  const auto refusal = [&](Policy policy) {
    return Refusal(VerifiedPlan(ModelPrograms(model), {.policy = policy, .previous = Save(map)}));
  };
  EXPECT_THAT(refusal(Policy::kRoundRobin), HasSubstr("--previous could keep none"));
  map.variables[0].blocks.pop_back();
  EXPECT_THAT(refusal(Policy::kBalanced), HasSubstr("do not tile it in whole rows"));
}

TEST(Adjust, AHashedTableGivesANewPserverItsShardsAndNoMore) {
  const std::vector<Placeable> table = {
      {.rows = 4096, .row_elements = 1, .is_table = true, .is_hashed = true}};
  const auto even = [](int pservers) {
    Placement placement = {.cuts = {{}}};
    for (int j = 0; j < pservers; ++j) placement.cuts[0].push_back({(4096 + j) / pservers, j});
    return placement;
  };
  for (const int count : {2, 9, 201}) {
    Inheritance previous = {even(count - 1).cuts, std::vector<bool>(count)};
    previous.is_new.back() = true;
    const Placement placement = Adjust({table, {}, count, 8192, even(count)}, &previous);
    int64_t moved = 0;
    ForEachOverlap(previous.cuts[0], placement.cuts[0], [&](int64_t rows, int from, int to) {
      if (from == to) return;
      EXPECT_EQ(to, count - 1);
      moved += rows;
    });
    EXPECT_NEAR(moved, 4096.0 / count, 1) << count;
  }
}

// The verifier, which every plan passes, knows which variables must be whole or together.
TEST_F(Replanning, RandomModelsStaySoundAndEven) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    ModelSpec model = RandomModel(dice);
    TranspileOptions options = RandomOptions(dice);
    const BlockMap before = Map(model, options);
    if (options.policy == Policy::kBalanced) {
      ASSERT_EQ(Layout(Replan(model, before, static_cast<int>(before.pservers.size()), options)),
                Layout(before));
    }
    for (ParameterSpec& parameter : model.parameters) {
      if (dice.OneIn(8)) parameter.optimizer = "mystery";
      if (dice.OneIn(8)) parameter.name += "_new";
      if (dice.OneIn(8) && !parameter.shape.empty()) parameter.shape[0] = dice.Size(20);
    }
    const int count = static_cast<int>(dice.Size(5));
    options.policy = Policy::kBalanced;
    options.pservers = absl::StrCat(count);
    const int64_t fresh = std::ranges::max(Map(model, options).PserverElements());
    const auto is_dense = [](const Variable& each) { return !each.push_rows; };
    if (dice.OneIn(2) && !std::ranges::all_of(Map(model, options).variables, is_dense)) {
      options.profile = ProfileOf(model, Zipf());
    }
    const BlockMap after = Replan(model, before, count, options);
    const int64_t fullest = std::ranges::max(after.PserverElements());
    EXPECT_LE(fullest, fresh + std::max(fresh / 100, 2 * options.min_block_elements));
    EXPECT_GE(fullest, after.lower_bound_elements);
    EXPECT_EQ(Replan(model, before, count, options), after);
  }
}

// Models of a realistic size, for which the promises hold.
std::vector<Placeable> RandomPlaceables(Dice& dice) {
  std::vector<Placeable> variables;
  for (int index = 0, count = 100 + static_cast<int>(dice.Below(100)); index < count; ++index) {
    const bool joins = index > 0 && variables.back().whole && dice.OneIn(3);
    variables.push_back({.rows = dice.Size(12),
                         .row_elements = 256 + dice.Size(10),
                         .whole = joins || dice.OneIn(10),
                         .group = joins ? variables.back().group : index,
                         .one_block_per_pserver = dice.OneIn(3)});
    if (variables.back().whole) variables.back().rows = dice.Size(8);
  }
  variables.push_back({.rows = 1'000'000 + dice.Size(26), .row_elements = 16, .is_table = true});
  return variables;
}

TEST(Adjust, RandomChangesOfCountMoveLittleAndKeepEveryConstraint) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    const std::vector<Placeable> variables = RandomPlaceables(dice);
    const int from = 1 + static_cast<int>(dice.Below(12));
    const int to = 1 + static_cast<int>(dice.Below(12));
    Inheritance previous = {PlaceBalanced(variables, from, 8192).cuts};
    for (int j = 0; j < to; ++j) previous.is_new.push_back(j >= from);
    const Placement after =
        Adjust({variables, {}, to, 8192, PlaceBalanced(variables, to, 8192)}, &previous);
    std::vector<int64_t> loads(to);
    int64_t total = 0;
    int64_t moved = 0;
    for (size_t index = 0; index < variables.size(); ++index) {
      const Placeable& variable = variables[index];
      const std::vector<Cut>& cuts = after.cuts[index];
      std::set<int> owners;
      int64_t rows = 0;
      for (const Cut& cut : cuts) {
        EXPECT_TRUE(owners.insert(cut.pserver).second || !variable.one_block_per_pserver);
        EXPECT_GE(cut.rows, variable.FewestRows(8192 / 8));
        loads.at(cut.pserver) += cut.rows * variable.row_elements;
        rows += cut.rows;
      }
      ASSERT_EQ(rows, variable.rows);
      if (variable.whole) {
        EXPECT_THAT(cuts, ElementsAre(Cut{rows, after.cuts[variable.group][0].pserver}));
      }
      total += variable.elements();
      ForEachOverlap(previous.cuts[index], cuts, [&](int64_t shared, int was, int is) {
        if (was != is) moved += shared * variable.row_elements;
      });
    }
    EXPECT_LE(std::ranges::max(loads), 1.01 * total / to);
    EXPECT_LE(moved, 1.1 * total * std::abs(to - from) / std::max(to, from));
  }
}

}  // namespace
}  // namespace blockmap::test
