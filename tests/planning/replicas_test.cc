// Where replicas go, and what their owners run. A failure of a property names its seed.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "absl/strings/str_join.h"
#include "plan/bind.h"
#include "tests/planning/guided_plans.h"
#include "tests/support/random_models.h"
#include "tests/support/refusal.h"
#include "tests/support/table_options.h"
#include "tests/verify/planting.h"
#include "transpiler/report/owner_changes.h"

namespace blockmap::test {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;

ModelSpec OneMatrix() { return {.parameters = {{"w", {12'000, 1000}}}}; }

ModelSpec LayersAndATable() {
  ModelSpec model = {.parameters = {TableOf("t", 2'000'000)}};
  for (int layer = 0; layer < 24; ++layer) {
    model.parameters.push_back({absl::StrCat("w", layer), {int64_t{256} << (layer % 4), 1024}});
    model.parameters.push_back({absl::StrCat("b", layer), {1024}});
  }
  return model;
}

std::string EndpointsOnHosts(const std::vector<int>& hosts) {
  std::vector<std::string> endpoints;
  endpoints.reserve(hosts.size());
  for (const int host : hosts)
    endpoints.push_back(absl::StrCat("h", host, ":", 1 + endpoints.size()));
  return absl::StrJoin(endpoints, ",");
}

// The fullest pserver over the mean, with replicas.
double ImbalanceOfCopies(const BlockMap& map) {
  const Balance balance = BalanceOf(map);
  int64_t fullest = 0;
  for (const Load& load : balance.pservers) {
    fullest = std::max(fullest, load.elements + load.replica_elements);
  }
  return static_cast<double>(fullest * std::ssize(map.pservers)) /
         static_cast<double>(balance.total.elements * map.replicas);
}

int64_t CopiedElements(const BlockMap& before, const BlockMap& after) {
  int64_t copied = 0;
  for (size_t index = 0; index < before.variables.size(); ++index) {
    for (const OwnerChange& change :
         OwnerChanges(before.variables[index], after.variables[index])) {
      copied += change.size_elements * std::ssize(change.NewOwners());
    }
  }
  return copied;
}

TEST(Replicas, AreRefusedByName) {
  const auto refusal = [](const TranspileOptions& options) {
    return Refusal(VerifiedPlan(FixturePrograms("sgd_v1"), options));
  };
  EXPECT_THAT(refusal({.pservers = "2", .replicas = 0}),
              HasSubstr("--replicas must be at least 1"));
  EXPECT_THAT(
      refusal({.pservers = "2", .replicas = 3}),
      HasSubstr("--replicas 3 gives each block 3 owners, which is too many for 2 pservers"));
  EXPECT_THAT(refusal({.pservers = "2", .mode = Mode::kAsync, .replicas = 2}),
              HasSubstr("--replicas needs sync mode"));
  EXPECT_THAT(refusal({.pservers = "2", .target = Target::kFluid18, .replicas = 2}),
              HasSubstr("leave out --replicas or --target"));
}

TEST(Replicas, AnyModelVerifiesKeepsItsFirstOwnersAndUsesAllTheHostsThatItCan) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const ModelSpec model = RandomModel(dice);
    TranspileOptions options = RandomOptions(dice);
    options.mode = Mode::kSync;
    std::vector<int> hosts(1 + dice.Size(4));
    const int64_t host_count = dice.Size(3);
    for (int& host : hosts) host = static_cast<int>(dice.Below(host_count));
    options.pservers = EndpointsOnHosts(hosts);
    const BlockMap single = GuidedPlans::Map(model, options);
    options.replicas =
        2 + static_cast<int>(dice.Below(std::min<int64_t>(3, std::ssize(hosts) - 1)));
    const absl::StatusOr<Plan> plan = VerifiedPlan(ModelPrograms(model), options);
    ASSERT_TRUE(plan.ok()) << plan.status();
    ASSERT_EQ(Moved(single, plan->map), 0);
    ASSERT_NE(single.fingerprint, plan->map.fingerprint);
    const size_t wanted =
        std::min<size_t>(options.replicas, std::set(hosts.begin(), hosts.end()).size());
    for (const Variable& variable : plan->map.variables) {
      for (const Block& block : variable.blocks) {
        std::set<int> used;
        ForEachOwner(block, [&](int owner) { used.insert(hosts[owner]); });
        ASSERT_EQ(used.size(), wanted) << block.name;
      }
    }
    options.trainers *= 7;
    ASSERT_EQ(GuidedPlans::Map(model, options).fingerprint, plan->map.fingerprint);
  }
}

TEST(Replicas, EveryFixtureThatCanBeDistributedCanHaveThem) {
  int checked = 0;
  for (const std::string& name : FixtureNames()) {
    if (!exists(FixturePath(name + "/startup.pb"))) continue;
    const ProgramPair programs = FixturePrograms(name);
    if (!VerifiedPlan(programs, SmallBlocks(3)).ok()) continue;
    for (const int pservers : {2, 3, 40}) {
      TranspileOptions options = SmallBlocks(pservers);
      options.replicas = 2;
      EXPECT_EQ(VerifiedPlan(programs, options).status(), absl::OkStatus()) << name;
    }
    ++checked;
  }
  EXPECT_GT(checked, 25);
}

TEST(Replicas, KeepMemoryLevelAndShareALossAmongSeveral) {
  for (const ModelSpec& model : {OneMatrix(), LayersAndATable()}) {
    for (const auto& [pservers, replicas] : {std::pair{3, 2}, {4, 3}, {8, 2}, {8, 3}, {30, 2}}) {
      SCOPED_TRACE(absl::StrCat(pservers, " pservers and ", replicas, " replicas"));
      const BlockMap map =
          GuidedPlans::Map(model, {.pservers = absl::StrCat(pservers), .replicas = replicas});
      EXPECT_LE(ImbalanceOfCopies(map), 1.02);
      std::vector<std::map<int, int64_t>> taken_over(pservers);
      for (const Variable& variable : map.variables) {
        for (const Block& block : variable.blocks) {
          taken_over[block.pserver][block.replicas[0]] += block.size_elements;
        }
      }
      const std::vector<int64_t> shares = map.PserverElements();
      for (int j = 0; j < pservers; ++j) {
        for (const auto& [successor, elements] : taken_over[j]) {
          EXPECT_LE(elements, shares[j] * (pservers < 8 ? 80 : 55) / 100) << j << " " << successor;
        }
      }
    }
  }
}

TEST(Replicas, OfAHashedTableAreLevelByThemselves) {
  const TableOptions options(R"("hashed": true)", {.pservers = "5", .replicas = 2});
  const BlockMap map = GuidedPlans::Map(LayersAndATable(), options.get());
  const Variable& table = *std::ranges::find(map.variables, "t", &Variable::name);
  std::vector<int64_t> shards(5);
  for (const Block& block : table.blocks) {
    ForEachOwner(block, [&](int owner) { shards[owner] += RowsOf(table, block).count; });
  }
  EXPECT_THAT(shards, Each(::testing::Le(2 * Hashing::kShards * 102 / 100 / 5)));
}

TEST(Replicas, StayWhereTheyWereIfTheyCan) {
  const GuidedPlans plans;
  for (const ModelSpec& model : {OneMatrix(), LayersAndATable()}) {
    BlockMap before = GuidedPlans::Map(model, {.pservers = "2", .replicas = 2});
    const int64_t copies = 2 * BalanceOf(before).total.elements;
    for (const int pservers : {3, 4, 5, 6, 7, 8, 7, 6}) {
      SCOPED_TRACE(pservers);
      const BlockMap after = plans.Replan(model, before, pservers, {.replicas = 2});
      const int64_t least = copies / std::max<int64_t>(pservers, std::ssize(before.pservers));
      EXPECT_LE(CopiedElements(before, after), least * 115 / 100);
      EXPECT_LE(ImbalanceOfCopies(after), 1.03);
      EXPECT_EQ(plans.Replan(model, after, pservers, {.replicas = 2}).fingerprint,
                after.fingerprint);
      before = after;
    }
  }
}

TEST(Replicas, LeaveAHostThatTheirFirstOwnerHasComeTo) {
  const GuidedPlans plans;
  const BlockMap before = GuidedPlans::Map(OneMatrix(), {.pservers = "4", .replicas = 2});
  const BlockMap after = GuidedPlans::Map(
      OneMatrix(),
      {.pservers = EndpointsOnHosts({0, 0, 1, 1}), .previous = plans.Save(before), .replicas = 2});
  for (const Block& block : after.variables[0].blocks) {
    EXPECT_NE(block.pserver / 2, block.replicas[0] / 2);
  }
}

TEST(Replicas, CountTowardsMemory) {
  const auto map_for = [](int trainers, int replicas) {
    return GuidedPlans::Map(OneMatrix(),
                            {.pservers = "2", .trainers = trainers, .replicas = replicas});
  };
  BlockMap map = map_for(1, 2);
  EXPECT_THAT(map.pserver_memory_bytes, Each(2 * map_for(1, 1).pserver_memory_bytes[0]));
  ASSERT_EQ(BindCounts(map, 2, 5), absl::OkStatus());
  EXPECT_EQ(map, map_for(5, 2));
  EXPECT_THAT(
      Refusal(VerifiedPlan(ModelPrograms(OneMatrix()),
                           {.pservers = "2", .pserver_memory_bytes = 50'000'000, .replicas = 2})),
      HasSubstr("the least that would fit is 4 pservers"));
}

TEST(Replicas, LetEvenAnIdlePserverEndEveryStage) {
  const ModelSpec model = {.parameters = {{"w", {4, 4}, "lamb"}}, .clip = Clip::kByGlobalNorm};
  const Plan plan = VerifiedPlan(ModelPrograms(model), {.pservers = "4", .replicas = 2}).value();
  ASSERT_EQ(BalanceOf(plan.map).idle.size(), 2);
  for (const ProgramPair& pserver : plan.pservers) {
    std::vector<int64_t> participants;
    for (const Op& op : pserver.main.top().ops) {
      if (op.type == kTotalsOp) participants.push_back(op.GetInt("participants"));
    }
    EXPECT_THAT(participants, ::testing::ElementsAre(4, 4));
  }
  const Block& block = plan.map.variables[0].blocks[0];
  EXPECT_EQ(Listing(plan.pservers[block.replicas[0]].main),
            Listing(plan.pservers[block.pserver].main));
  EXPECT_EQ(Listing(plan.pservers[block.replicas[0]].startup),
            Listing(plan.pservers[block.pserver].startup));
}

TEST(Replicas, PutWhatNoBlockNeedsOnEveryPserver) {
  ProgramPair programs =
      ModelPrograms({.parameters = {{"w", {4, 4}}}, .clip = Clip::kByGlobalNorm});
  const Var last_factor = std::ranges::find(programs.main.top().vars, "w", &Var::name)
                              ->WithShape(Shape{1})
                              .WithName("last_factor");
  programs.main.top().vars.push_back(last_factor);
  programs.startup.top().vars.push_back(last_factor);
  programs.main.top().ops.push_back(Assign("factor", "last_factor"));
  programs.startup.top().ops.push_back({.type = "fill_constant",
                                        .outputs = {{"Out", {"last_factor"}}},
                                        .attrs = {LongsAttr("shape", Shape{1})}});
  const Plan plan = VerifiedPlan(programs, {.pservers = "3", .replicas = 2}).value();
  const auto listed = std::ranges::find(plan.map.persistables, "last_factor", &Persistable::name);
  EXPECT_EQ(listed->pserver, 0);
  EXPECT_THAT(listed->replicas, ::testing::ElementsAre(1, 2));
  for (const ProgramPair& pserver : plan.pservers) {
    EXPECT_EQ(Listing(pserver.main, "last_factor"), "\nassign(factor) -> last_factor\n");
  }
}

}  // namespace
}  // namespace blockmap::test
