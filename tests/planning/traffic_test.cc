#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/strings/str_replace.h"
#include "plan/map_text.h"
#include "tests/planning/guided_plans.h"
#include "tests/support/refusal.h"
#include "transpiler/report/html.h"

namespace blockmap::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::Pair;

std::filesystem::path SamplePath() { return SourcePath("tests/fixtures/formats/profile_v1.jsonl"); }
std::string Sample() { return ReadFile(SamplePath()).value(); }
std::string SampleWith(const std::string& from, const std::string& to) {
  return absl::StrReplaceAll(Sample(), {{from, to}});
}

void ExpectSampleRates(const std::string& text) {
  EXPECT_THAT(
      ParseProfile(text).value(),
      ElementsAre(Pair("items", ElementsAre(FieldsAre(0, 50, 6))),
                  Pair("users", ElementsAre(FieldsAre(0, 10, 20), FieldsAre(10, 100, 10),
                                            FieldsAre(100, 500, 5), FieldsAre(500, 1000, 0)))));
}

// Profiles outlive releases. Never edit the stored sample; add one for a new version.
TEST(ProfileFormat, ReadsStoredVersion1HoweverItWasSaved) {
  ExpectSampleRates(Sample());
  ExpectSampleRates("\xEF\xBB\xBF" + SampleWith("\n", "\r\n\r\n"));
  ExpectSampleRates(SampleWith(", ", ",\n  "));
  ExpectSampleRates(SampleWith("1000,", "1000.0, \"note\": [1],"));
}

TEST(ProfileFormat, AnEntryReplacesItsPserversAndThoseOfOtherPlans) {
  const std::string plan = "0123456789abcdef";
  std::string text = WithEntry("", {"fedcba9876543210", 2, 1});
  text = WithEntry(text, {plan, 0, 1});
  text = WithEntry(text, {plan, 1, 8, {{"users", 1000, {{100, 400, 40}}}}});
  text = WithEntry(text, {plan,
                          0,
                          4,
                          {{"users", 1000, {{0, 10, 80}, {10, 90, 40}, {500, 500, 0}}},
                           {"items", 50, {{0, 50, 24}}}}});
  EXPECT_EQ(text, Sample());
}

TEST(ProfileFormat, DamageIsNamed) {
  const std::string first_line = Sample().substr(0, Sample().find('\n') + 1);
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"\n", "the file is empty"},
           {"rows,touches", "entry 1 is not valid JSON"},
           {"[1]", "entry 1: not a profile"},
           {Sample().substr(0, Sample().size() - 9), "entry 2 is cut short"},
           {SampleWith("version\": 1", "version\": 2"), "format_version 2 is newer"},
           {first_line, "no entry has rows 0-99 of 'users'"},
           {SampleWith(",[500,500,0]", ""), "no entry has rows 500-999 of 'users'"},
           {Sample() + first_line, "row 100 of 'users' is there twice"},
           {Sample() + SampleWith("0123", "3210"), "entry 3: it is of another plan"},
           {SampleWith("[0,50,24]", "[0,51,24]"), "table 'items': the range from row 0 ends past"},
           {SampleWith("[0,50,24]", "[0,50]"), "ranges must be a list of [first row"},
           {SampleWith("24]", "-1]"), "a range's touches must be a whole number from 0"},
           {SampleWith("steps\": 4", "steps\": 0"), "entry 2: trainer_steps must be"}}) {
    EXPECT_THAT(Refusal(ParseProfile(text)), HasSubstr(message));
  }
}

class ByTraffic : public GuidedPlans, public ::testing::Test {};

TEST_F(ByTraffic, TheMapStatesRowsIdsAndDenseVariablesForAllTrainers) {
  const BlockMap map = Map({{TableOf("users", 1000, 4), TableOf("items", 50, 4), {"w", {10}}}},
                           {.pservers = "2",
                            .trainers = 3,
                            .policy = Policy::kRoundRobin,
                            .min_block_elements = 2000,
                            .profile = SamplePath()});
  EXPECT_EQ(Layout(map), "\nusers: 0+2000@0 2000+2000@1\nitems: 0+200@0\nw: 0+10@1\n");
  EXPECT_EQ(map.variables[0].blocks[0].traffic_bytes, 3 * 35 * (16 + 8));
  EXPECT_EQ(map.variables[0].blocks[1].traffic_bytes, 0);
  EXPECT_EQ(map.variables[1].blocks[0].traffic_bytes, 3 * 6 * (16 + 8));
  EXPECT_EQ(map.variables[2].blocks[0].traffic_bytes, 3 * 2 * 40);
  EXPECT_EQ(map.lower_bound_traffic_bytes, (2520 + 432 + 240) / 2);
  EXPECT_EQ(ParseBlockMap(BlockMapJson(map)).value(), map);
  EXPECT_THAT(BlockMapJson(map), HasSubstr(R"("traffic_imbalance": 1.849624,)"));
  EXPECT_THAT(BlockMapHtml(map), HasSubstr(R"("traffic_bytes": 2520})"));
  EXPECT_THAT(BlockMapTable(map),
              ContainsRegex("traffic +1.8496 .busiest pserver / mean., lower bound 1.0000"));
  EXPECT_THAT(BlockMapTable(map), ContainsRegex("0 +2.9 KiB +2.5 KiB +users.block0"));
  EXPECT_THAT(BlockMapJson(Map({{{"w", {10}}}}, {})), Not(HasSubstr("traffic")));
}

// By the ids themselves, and not by what the map says.
double BusiestOverMean(const BlockMap& map, const Popularity& popularity) {
  std::vector<double> loads(map.pservers.size());
  double total = 0;
  for (const Block& block : map.variables[0].blocks) {
    const Rows rows = RowsOf(map.variables[0], block);
    for (int64_t done = 0; done < rows.count; done += 2048) {
      const double touched =
          Touched(popularity, rows.first + done, std::min<int64_t>(2048, rows.count - done));
      loads[block.pserver] += touched;
      total += touched;
    }
  }
  return std::ranges::max(loads) * static_cast<double>(loads.size()) / total;
}

TEST_F(ByTraffic, ZipfIdsAreSpreadAsEvenlyAsMemory) {
  const ModelSpec model = {{TableOf("t", 10'000'000)}};
  const std::filesystem::path profile = ProfileOf(model, Zipf());
  EXPECT_GT(BusiestOverMean(Map(model, {.pservers = "8", .policy = Policy::kRoundRobin}), Zipf()),
            6);
  EXPECT_LE(BusiestOverMean(Map(model, {.pservers = "8"}), Zipf()), 1.25);
  for (const char* pservers : {"2", "3", "8", "21", "64", "256"}) {
    SCOPED_TRACE(pservers);
    const BlockMap map = Map(model, {.pservers = pservers, .profile = profile});
    EXPECT_LE(BusiestOverMean(map, Zipf()), 1.03);
    EXPECT_NEAR(BalanceOf(map).traffic_imbalance, BusiestOverMean(map, Zipf()), 0.01);
    EXPECT_LE(BalanceOf(map).imbalance, 1.01);
    EXPECT_LE(BalanceOf(map).total.blocks,
              2 * BalanceOf(Map(model, {.pservers = pservers})).total.blocks);
  }
}

TEST_F(ByTraffic, HotRowsMayLieAnywhere) {
  // The vocabularies of three fields, one after the other.
  constexpr int64_t kField = 1'400'000;
  const ModelSpec model = {{TableOf("t", 3 * kField)}};
  EXPECT_GT(BusiestOverMean(Map(model, {.pservers = "8"}), Zipf(kField)), 2);
  const BlockMap map =
      Map(model, {.pservers = "8", .profile = ProfileOf(model, Zipf(kField), kField)});
  EXPECT_LE(BusiestOverMean(map, Zipf(kField)), 1.03);
  EXPECT_LE(BalanceOf(map).imbalance, 1.01);
}

TEST_F(ByTraffic, TablesMakeUpForAWholeVariableWhichBoundsTheRest) {
  const auto balance = [&](int64_t elements) {
    const ModelSpec model = {{TableOf("t", 4'000'000), {"w", {elements / 100, 100}, "mystery"}}};
    return BalanceOf(Map(model, {.pservers = "4", .profile = ProfileOf(model, Zipf())}));
  };
  EXPECT_LE(balance(50'000).traffic_imbalance, 1.02);
  const Balance bounded = balance(1'000'000);
  EXPECT_GT(bounded.traffic_lower_bound, 3);
  EXPECT_LE(bounded.traffic_imbalance, 1.02 * bounded.traffic_lower_bound);
  EXPECT_LE(bounded.imbalance, 1.01);
}

TEST_F(ByTraffic, AProfileThatDoesNotFitIsRefusedOrWarnedOf) {
  EXPECT_THAT(
      Refusal(VerifiedPlan(ModelPrograms({{TableOf("t", 50)}}), {.profile = SamplePath()})),
      HasSubstr("profile of another model: this one has none of its tables, such as 'items'"));
  const BlockMap map = Map({{TableOf("users", 55), TableOf("items", 60), TableOf("t", 50)}},
                           {.profile = SamplePath()});
  EXPECT_THAT(map.warnings, ElementsAre(HasSubstr("'users' has 55 rows but had 1000"),
                                        HasSubstr("'items' has 60 rows but had 50"),
                                        HasSubstr("the profile has no table 't'")));
  EXPECT_EQ(map.variables[0].blocks[0].traffic_bytes, 25 * (64 + 8));
  EXPECT_EQ(map.variables[1].blocks[0].traffic_bytes, 6 * (64 + 8));
}

}  // namespace
}  // namespace blockmap::test
