// What --hashed, --table-config and a sparse_embedding do to a plan.
#include <gmock/gmock.h>

#include <limits>
#include <random>

#include "plan/keys.h"
#include "plan/map_json.h"
#include "plan/op_traits.h"
#include "tests/support/models.h"
#include "tests/support/plans.h"
#include "tests/support/refusal.h"
#include "tests/support/table_options.h"
#include "transpiler/report/lookup.h"
#include "transpiler/tables/config.h"
#include "transpiler/verify/verify.h"

namespace blockmap::test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::Not;

ProgramPair TableModel(const std::string& optimizer = "sgd", bool decays = false) {
  return ModelPrograms({{{.name = "t",
                          .shape = {10, 1},
                          .optimizer = optimizer,
                          .is_table = true,
                          .decays = decays}},
                        Clip::kByGlobalNorm});
}

absl::StatusOr<Plan> Configured(const std::string& settings,
                                const ProgramPair& programs = TableModel()) {
  return VerifiedPlan(programs, TableOptions(settings, {.pservers = "3"}).get());
}

TEST(Keys, CodesAreUndoneAndNeverChange) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 1000; ++i) {
    const auto key = static_cast<int64_t>(random());
    ASSERT_EQ(KeyOfCode(CodeOfKey(key)), key);
  }
  EXPECT_EQ(static_cast<uint64_t>(CodeOfKey(1)), 0xb456bcfc34c2cb2c);
  EXPECT_EQ(Hashing::ShardOf(1), 0xb45 - 2048);
  EXPECT_EQ(ShardOfCode(std::numeric_limits<int64_t>::min()), 0);
  EXPECT_EQ(ShardOfCode(std::numeric_limits<int64_t>::max()), Hashing::kShards - 1);
}

TEST(HashedTable, IsSplitEvenlyHoweverNarrowAndComesBackFromTheMap) {
  const BlockMap map = Configured(R"("hashed": true, "optimizer": "adam", "learning_rate": 0.1,
      "admit_after": 3, "admit_probability": 0.3, "evict_after": 7, "max_memory": "3GiB",
      "when_full": "evict")")
                           ->map;
  EXPECT_EQ(Layout(map), "\nt: 0+1366@0 1366+1365@1 2731+1365@2\n");
  EXPECT_EQ(map.variables[0].hashing, (Hashing{3, 0.3, 7, int64_t{3} << 30, true, 12 + 32}));
  EXPECT_NEAR(static_cast<double>(map.pserver_memory_bytes[0]), 1 << 30, 1 << 20);
  EXPECT_EQ(*ParseBlockMap(BlockMapJson(map)), map);
  EXPECT_THAT(*LookUp(map, "t", 1), HasSubstr("key 1 is in virtual shard 837, and row 837 of t is "
                                              "on pserver 0"));
}

TEST(HashedTable, LimitsAndTheRateMayChangeForAResumeButNotWithinAJob) {
  const BlockMap first = Configured(R"("hashed": true)")->map;
  for (const char* more : {R"("evict_after": 5)", R"("max_memory": "1GiB")", R"("admit_after": 2)",
                           R"("learning_rate": 1)"}) {
    const BlockMap other = Configured(absl::StrCat(R"("hashed": true, )", more))->map;
    EXPECT_EQ(other.model_fingerprint, first.model_fingerprint) << more;
    EXPECT_NE(other.fingerprint, first.fingerprint) << more;
  }
  EXPECT_NE(Configured(R"("hashed": true, "optimizer": "adagrad")")->map.model_fingerprint,
            first.model_fingerprint);
}

TEST(HashedTable, TheVerifierHoldsTheMapToItsPrograms) {
  Plan plan = *Configured(R"("hashed": true, "learning_rate": 0.5)");
  plan.map.variables[0].own_rate = 0.25;
  StampPlan(plan);
  EXPECT_THAT(Verify(plan), Contains(HasSubstr("and the map differ on the rate")));
  plan = *Configured("");
  plan.map.variables[0].hashing = Hashing{.key_bytes = 36};
  EXPECT_THAT(Verify(plan), Contains(HasSubstr("not a matrix of 4096 virtual shards")));
}

TEST(TableConfig, AnOptimizerReplacesTheProgramsWithItsState) {
  const Plan plan =
      *Configured(R"("hashed": true, "optimizer": "rowwise_adagrad")", TableModel("adam"));
  std::vector<std::string> names;
  for (const Persistable& each : plan.map.persistables) names.push_back(each.name);
  EXPECT_THAT(names, ::testing::UnorderedElementsAre("t", "t@blockmap.Moment", "learning_rate"));
}

TEST(TableConfig, WhatCannotWorkIsRefusedByName) {
  const std::string hashed = R"("hashed": true)";
  EXPECT_THAT(Refusal(Configured(hashed, TableModel("adam"))),
              HasSubstr("'adam' would touch every"));
  EXPECT_THAT(Refusal(Configured(hashed, TableModel("momentum"))), HasSubstr("'momentum' would"));
  EXPECT_THAT(Refusal(Configured(hashed, TableModel("sgd", true))), HasSubstr("no regularizer"));
  EXPECT_THAT(Refusal(VerifiedPlan(TableModel(), {.hashed = {"u"}})),
              HasSubstr("no table 'u'; its first is 't'"));
  EXPECT_THAT(Refusal(VerifiedPlan(TableModel(), {.target = Target::kFluid18, .hashed = {"t"}})),
              HasSubstr("stock Paddle"));
  for (const auto& [settings, message] : std::map<std::string, std::string>{
           {R"("evict_after": 3)", "evict_after is for a hashed table"},
           {R"("optimizer": "rowwise_adagrad")", "rowwise_adagrad is for a hashed table"},
           {R"("hashed": true, "max_memory": "1KiB")", "must be at least 2359296 bytes"},
           {R"("max_memory": "8G")", "give a size"},
           {R"("when_full": "evict")", "needs a \"max_memory\""},
           {R"("lerning_rate": 1)", "the nearest known one is 'learning_rate'"},
           {R"("optimizer": "sgd", "beta1": 0.5)", "is no setting of sgd"},
           {R"("optimizer": "adam", "beta1": 1)", "below 1"},
           {R"("optimizer": "adagrad", "epsilon": 0)", "above 0"},
           {R"("bounds": [1, -1])", "low below high"},
           {R"("initializer": ["normal", 1])", R"(["normal", mean, std])"}}) {
    EXPECT_THAT(Refusal(Configured(settings)), HasSubstr(message)) << settings;
  }
  EXPECT_THAT(Refusal(ParseTableConfigs(R"({"format_version": 2})")), HasSubstr("upgrade"));
}

TEST(TableConfig, TheSampleOfVersion1IsReadWhole) {
  const TableConfigs configs =
      *ParseTableConfigs(*ReadTableConfigText(SourcePath("tests/fixtures/formats/tables_v1.json")));
  const TableConfig& users = configs.at("users");
  EXPECT_EQ(users.optimizer->settings,
            (std::map<std::string, double>{{"epsilon", 1e-8}, {"initial_accumulator", 3}}));
  EXPECT_EQ(users.initializer->attributes.at("max"), 0.01);
  EXPECT_EQ(users.bounds, std::pair(-10.0, 10.0));
  EXPECT_EQ(
      std::tuple(users.hashed, users.learning_rate, users.admit_after, users.admit_probability,
                 users.evict_after, users.max_bytes, users.evicts_when_full),
      std::tuple(true, 0.05, 3, 0.5, 100'000, int64_t{8} << 30, true));
  EXPECT_EQ(configs.at("items").optimizer->settings.at("beta2"), 0.99);
  EXPECT_EQ(configs.at("wide").optimizer->settings.at("l1"), 0.5);
}

ProgramPair WithEntry(const std::string& entry) {
  ProgramPair programs = FixturePrograms("sparse_embedding_v2");
  for (Op& op : programs.main.top().ops) {
    if (IsLookup(op) || IsLookupGradient(op)) op.SetAttr(StringAttr("entry", entry));
  }
  return programs;
}

const Hashing& RulesOf(const Plan& plan) {
  return *std::ranges::find(plan.map.variables, "table", &Variable::name)->hashing;
}

TEST(SparseEmbedding, EachEntryIsHonouredOrRefused) {
  EXPECT_EQ(RulesOf(*VerifiedPlan(WithEntry("count_filter_entry:3"), {})).admit_after, 3);
  EXPECT_EQ(RulesOf(*VerifiedPlan(WithEntry("probability_entry:0.25"), {})).admit_probability,
            0.25);
  const TableOptions half(R"("admit_probability": 0.5)", {}, "table");
  EXPECT_EQ(RulesOf(*VerifiedPlan(WithEntry("count_filter_entry:3"), half.get())).admit_after, 3);
  const ProgramPair clicks = WithEntry("show_click_entry:show:click");
  EXPECT_THAT(Refusal(VerifiedPlan(clicks, {})), HasSubstr("entry 'show_click_entry:show:click'"));
  const Plan plan = *VerifiedPlan(
      clicks, TableOptions(R"("admit_after": 2, "optimizer": "sgd")", {}, "table").get());
  EXPECT_EQ(RulesOf(plan).admit_after, 2);
  EXPECT_THAT(plan.map.warnings, Not(Contains(HasSubstr("sparse_embedding"))));
}

}  // namespace
}  // namespace blockmap::test
