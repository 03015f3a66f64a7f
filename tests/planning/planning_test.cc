#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>

#include "absl/strings/str_cat.h"
#include "plan/endpoints.h"
#include "plan/figures.h"
#include "tests/support/models.h"
#include "tests/support/plans.h"
#include "tests/support/refusal.h"

namespace blockmap::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

BlockMap MapOf(const std::vector<ParameterSpec>& parameters, const TranspileOptions& options) {
  return VerifiedPlan(ModelPrograms({parameters}), options).value().map;
}

ParameterSpec Table(const std::string& name, const Shape& shape) {
  return {.name = name, .shape = shape, .is_table = true};
}

TEST(Placement, OnePserverGivesOneBlockAVariable) {
  const ModelSpec spec = {
      {{.name = "bias", .shape = {2048}, .optimizer = "momentum", .decays = true},
       Table("table", {100'000, 8})},
      Clip::kByGlobalNorm};
  for (const Policy policy : {Policy::kBalanced, Policy::kRoundRobin}) {
    EXPECT_EQ(
        Layout(VerifiedPlan(ModelPrograms(spec), {.policy = policy, .min_block_elements = 1})->map),
        "\nbias: 0+2048@0\ntable: 0+800000@0\n");
  }
}

TEST(Placement, AVectorOfOddLengthIsTiled) {
  EXPECT_EQ(Layout(MapOf({{"b", {30'001}}}, {.pservers = "2"})), "\nb: 0+15001@0 15001+15000@1\n");
  EXPECT_EQ(Layout(MapOf({{"b", {30'001}}}, {.pservers = "3"})),
            "\nb: 0+10001@0 10001+10001@1 20002+9999@2\n");
}

TEST(Placement, PserversWithoutBlocksAreIdle) {
  const Plan plan =
      VerifiedPlan(ModelPrograms({{{"w", {13, 1}}, {"b", {1}}}}), {.pservers = "4"}).value();
  EXPECT_EQ(Layout(plan.map), "\nw: 0+13@0\nb: 0+1@1\n");
  EXPECT_THAT(BalanceOf(plan.map).idle, ElementsAre(2, 3));
  EXPECT_EQ(plan.map.variables[0].whole_reason, "too small for two blocks of 8192 elements");
  EXPECT_EQ(Listing(plan.pservers[3].main) + Listing(plan.pservers[3].startup), "\n\n");
}

TEST(Placement, SizesPast32BitsAreExact) {
  const BlockMap map = MapOf({Table("t", {14'262'238, 128})}, {});
  EXPECT_EQ(Layout(map), "\nt: 0+1825566464@0\n");
  EXPECT_EQ(BalanceOf(map).total.bytes, 7'302'265'856);
  EXPECT_EQ(Layout(MapOf({{"w", {1LL << 33, 4}}}, {.pservers = "2"})),
            "\nw: 0+17179869184@0 17179869184+17179869184@1\n");
}

TEST(Placement, RoundRobinCutsAndDealsAsFluidDoes) {
  EXPECT_EQ(Layout(MapOf({{"a", {64, 520}}, {"b", {520}}, {"c", {10, 2000}}, {"d", {30'001}}},
                         {.pservers = "3", .policy = Policy::kRoundRobin})),
            R"(
a: 0+11440@0 11440+11440@1 22880+10400@2
b: 0+520@0
c: 0+10000@1 10000+10000@2
d: 0+10001@0 10001+10001@1 20002+9999@2
)");
}

TEST(Placement, DenseVariablesAndEachLargeTableAreSpreadByThemselves) {
  const BlockMap map = MapOf({{"w", {3000, 1000}},
                              {"v", {1000, 1100}},
                              Table("users", {1'000'003, 16}),
                              Table("items", {300'000, 8})},
                             {.pservers = "4"});
  std::map<std::string, std::vector<int64_t>> shares;
  for (const Variable& variable : map.variables) {
    std::vector<int64_t>& share = shares[variable.pull_rows ? variable.name : "dense"];
    share.resize(4);
    for (const Block& block : variable.blocks) share[block.pserver] += block.size_elements;
  }
  EXPECT_LE(std::ranges::max(shares["dense"]), 1.01 * 4'100'000 / 4);
  EXPECT_LE(std::ranges::max(shares["users"]), 1.01 * 16'000'048 / 4);
  EXPECT_LE(std::ranges::max(shares["items"]), 1.01 * 2'400'000 / 4);
}

TEST(Placement, ATablesLowIdsReachEveryPserverInFewBlocks) {
  const std::vector<Block> blocks =
      MapOf({Table("t", {10'000'000, 16})}, {.pservers = "4"}).variables[0].blocks;
  for (int j = 0; j < 4; ++j) {
    EXPECT_EQ(blocks[j].pserver, j);
    EXPECT_EQ(blocks[j].offset_elements, 8192 * j);
  }
  EXPECT_LE(blocks.size(), 4 * 14) << "log2(10,000,000 / 4 / 512) bands and two more";
}

TEST(Placement, BlocksGetSmallerWhereOnlyThatKeepsThePromise) {
  std::vector<ParameterSpec> parameters;
  parameters.reserve(62 * 8 + 1);
  for (int index = 0; index < 62 * 8 + 1; ++index) {
    parameters.push_back({absl::StrCat("w", index), {127, 128}});
  }
  const BlockMap map = MapOf(parameters, {.pservers = "8"});
  EXPECT_LE(BalanceOf(map).imbalance, 1.01) << "uncut, one pserver has 63 of a mean of 62.125";
  for (const Variable& variable : map.variables) {
    for (const Block& block : variable.blocks) EXPECT_GE(block.size_elements, 8192 / 8);
  }
}

TEST(Placement, TheLowerBoundShowsWhatRowsAndWholeVariablesPrevent) {
  const Balance rows = BalanceOf(MapOf({{"w", {5, 2'000'000}}}, {.pservers = "4"}));
  EXPECT_DOUBLE_EQ(rows.imbalance, 1.6);
  EXPECT_DOUBLE_EQ(rows.lower_bound, 1.6);
  const Balance whole =
      BalanceOf(MapOf({{"w", {3000, 1000}, "mystery"}, {"v", {1000, 1000}}}, {.pservers = "2"}));
  EXPECT_DOUBLE_EQ(whole.imbalance, 1.5);
  EXPECT_DOUBLE_EQ(whole.lower_bound, 1.5);
}

constexpr int64_t kMiB = 1 << 20;

TEST(Memory, CountsStateAndAGradientForEachTrainer) {
  const ProgramPair programs = ModelPrograms({{{"w", {25'600, 1024}, "adam"}}});
  const auto plan = [&](int pservers, int64_t allowed) {
    return VerifiedPlan(
        programs,
        {.pservers = absl::StrCat(pservers), .trainers = 2, .pserver_memory_bytes = allowed});
  };
  EXPECT_EQ(Refusal(plan(1, 200 * kMiB)),
            "pserver 0 needs 524288000 bytes (500.0 MiB) for parameters, optimizer state and the "
            "gradient buffers of 2 trainers, and --pserver-memory allows 209715200 (200.0 MiB); "
            "the least that would fit is 3 pservers");
  EXPECT_FALSE(plan(2, 200 * kMiB).ok());
  EXPECT_TRUE(plan(3, 200 * kMiB).ok());
  EXPECT_THAT(plan(1, 500 * kMiB).value().map.pserver_memory_bytes, ElementsAre(500 * kMiB));
  EXPECT_FALSE(plan(1, 500 * kMiB - 1).ok());
}

TEST(Memory, SaysWhenNoCountWouldFit) {
  EXPECT_THAT(Refusal(VerifiedPlan(ModelPrograms({{{"w", {1024, 1024}, "mystery"}}}),
                                   {.pservers = "8", .pserver_memory_bytes = kMiB})),
              HasSubstr("no count of pservers up to 16384 would fit ('w' stays whole: op 'myst"));
}

TEST(Endpoints, AreACountOrAListAsPeopleTypeIt) {
  EXPECT_THAT(ParseEndpoints("2").value(), ElementsAre("127.0.0.1:6170", "127.0.0.1:6171"));
  EXPECT_THAT(ParseEndpoints("ps-0.svc:80, [::1]:080,localhost:1,").value(),
              ElementsAre("ps-0.svc:80", "[::1]:80", "localhost:1"));
  for (const char* text : {"", "host", "host:", ":80", "a:0", "a:65536", "a:1,,b:1", "::1:80",
                           "1.2.3.256:80", "http://a:80", "a:1 b:1", "a:1;b:1"}) {
    EXPECT_THAT(Refusal(ParseEndpoints(text)), HasSubstr("is malformed")) << text;
  }
  for (const char* text : {"a:1,A:01", "localhost:1,127.0.0.1:1", "[::1]:1,[0::1]:1"}) {
    EXPECT_THAT(Refusal(ParseEndpoints(text)), HasSubstr("duplicate of pserver 0")) << text;
  }
  for (const char* text : {"0", "-1", "16385", "99999999999"}) {
    EXPECT_THAT(Refusal(ParseEndpoints(text)), HasSubstr("from 1 to 16384")) << text;
  }
}

}  // namespace
}  // namespace blockmap::test
