#include "plan/map_json.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>

#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "tests/report/sample_map.h"
#include "tests/support/locations.h"

namespace blockmap {
namespace {

using ::testing::StartsWith;

std::string StoredSample() {
  return ReadFile(test::SourcePath("tests/fixtures/formats/block_map_v1.json")).value();
}

std::string Refusal(const std::string& text) {
  const absl::Status status = ParseBlockMap(text).status();
  EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
  return absl::StrReplaceAll(status.message(), {{"; transpile again for a fresh map", ""}});
}

std::string SampleWith(const std::string& old_text, const std::string& new_text) {
  std::string text = StoredSample();
  return text.replace(text.find(old_text), old_text.size(), new_text);
}

// Plans outlive releases. Never edit the stored sample; add one for a new version.
TEST(MapJson, ReadsStoredVersion1) {
  EXPECT_EQ(ParseBlockMap(StoredSample()).value(), test::SampleMap());
}

TEST(MapJson, WritesAndReadsStoredVersion1WithReplicas) {
  const std::string stored =
      ReadFile(test::SourcePath("tests/fixtures/formats/block_map_v1_replicas.json")).value();
  EXPECT_EQ(BlockMapJson(test::SampleMapWithReplicas()), stored);
  EXPECT_EQ(ParseBlockMap(stored).value(), test::SampleMapWithReplicas());
}

TEST(MapJson, AMapWithoutReplicasSaysSoAndIsOtherwiseAsItWasStored) {
  const std::string json = BlockMapJson(test::SampleMap());
  EXPECT_THAT(json, ::testing::HasSubstr(R"("pserver": 0, "replicas": [])"));
  EXPECT_EQ(absl::StrReplaceAll(json, {{R"( "replicas": [],)", ""}, {R"( "replicas": 1,)", ""}}),
            StoredSample());
}

TEST(MapJson, RefusesReplicasThatAreUnknownOrListedTwice) {
  const auto with = [](const std::string& replicas) {
    return Refusal(SampleWith(R"("id": 1,)", R"("replicas": )" + replicas + ","));
  };
  EXPECT_EQ(with("[0, 3]"),
            "field variables[0].blocks[1].replicas has 3, but the map has 3 pservers");
  EXPECT_EQ(with("[2, 2]"), "field variables[0].blocks[1].replicas has pserver 2 twice");
  EXPECT_EQ(with("2"), "field variables[0].blocks[1].replicas must be a list");
}

TEST(MapJson, RoundTripsHostileNamesAndOtherSettings) {
  BlockMap map = test::HostileMap();
  map.target = Target::kFluid18;
  map.mode = Mode::kAsync;
  map.policy = Policy::kRoundRobin;
  map.loss_reduction = LossReduction::kSum;
  map.variables[0].shape = {int64_t{1} << 50};
  map.variables[0].blocks[1].size_elements = (int64_t{1} << 50) - 1;
  EXPECT_EQ(ParseBlockMap(BlockMapJson(map)).value(), map);
}

TEST(MapJson, RoundTripsGapsOverlapsAndEmptyVariables) {
  BlockMap map = test::SampleMap();
  map.variables[0].shape = {6, 0};
  map.variables[1].blocks[0].size_elements = 0;
  map.variables[2].blocks[1].offset_elements = 3;
  EXPECT_EQ(ParseBlockMap(BlockMapJson(map)).value(), map);
}

TEST(MapJson, NeedsOnlyTheFixedFieldsInAnyOrderAndSkipsUnknownOnes) {
  const BlockMap expected{
      .fingerprint = "f",
      .pservers = {"a:1"},
      .variables = {
          {.name = "s", .dtype = "float32", .gradient = "s@GRAD", .blocks = {{0, "s", 0, 1, 0}}}}};
  EXPECT_EQ(ParseBlockMap("\xEF\xBB\xBF"
                          R"({"variables": [{"blocks": [
      {"name": "s", "offset": 0, "size": 1, "pserver": 0, "more": {"a": 1}}],
      "notes": [{"name": 1}], "name": "s", "shape": []}],
      "later": [{"blocks": [{}]}], "pservers": ["a:1"], "fingerprint": "f", "format_version": 1})")
                .value(),
            expected);
}

TEST(MapJson, AWholeNumberMayHaveAPoint) {
  EXPECT_EQ(ParseBlockMap(SampleWith(R"("size": 4,)", R"("size": 4.0,)")).value(),
            test::SampleMap());
}

TEST(MapJson, NamesTheFieldAtFault) {
  const std::string range = " must be a whole number from 0 to 1125899906842624";
  const std::vector<std::array<std::string, 3>> cases = {
      {R"("offset": 16)", R"("offset": -16)", "variables[0].blocks[1].offset" + range},
      {R"("size": 4)", R"("size": "4")", "variables[1].blocks[0].size" + range},
      {R"("size": 4)", R"("size": 4.5)", "variables[1].blocks[0].size" + range},
      {R"("size": 4)", R"("size": 18446744073709551615)", "variables[1].blocks[0].size" + range},
      {R"("size": 4)", R"("size": 99999999999999999999)", "variables[1].blocks[0].size" + range},
      {R"("size": 4, )", "", "variables[1].blocks[0].size is missing"},
      {"[6, 4]", "[6, -1]", "variables[0].shape[1]" + range},
      {"[6, 4]", "[4294967296, 4294967296]", "variables[0].shape has more than 2^50 elements"},
      {"[6, 4]", "{}", "variables[0].shape must be a list"},
      {R"("blocks": [{)", R"("blocks": [[0, 16], {)",
       "variables[0].blocks must be a list of objects"},
      {R"("pserver": 0, "id": 5)", R"("pserver": 3)",
       "frozen_tables[0].blocks[0].pserver is 3, but the map has 3 pservers"},
      {R"("pserver": 0, "init)", R"("pserver": 7, "init)",
       "persistables[3].pserver is 7, but the map has 3 pservers"},
      {R"("w@GRAD")", R"("")", "variables[0].gradient must not be empty"},
      {"true", "1", "variables[2].push_rows must be true or false"},
      {R"("sync")", R"("geo")", "mode must be one of sync, async"},
      {R"("b:2")", "2", "pservers[1] must be a string"},
      {R"("pservers": [)", R"("pservers": [], "old": [)", "pservers must not be empty"},
      {R"("variables": [)", R"("variables": {"w": {}}, "old": [)", "variables must be a list"},
      {R"("fingerprint")", R"("other")", "fingerprint is missing"},
      {R"(, "memory_bytes": 600)", "", "loads gives the memory of 2 pservers, but the map has 3"},
      {"[6, 4]", std::string(100'000, '['), "variables is nested more than 32 deep"},
  };
  for (const auto& [old_text, new_text, message] : cases) {
    EXPECT_EQ(Refusal(SampleWith(old_text, new_text)), "field " + message);
  }
  EXPECT_EQ(Refusal(SampleWith(R"("size": 4)", R"("size": 1e999)")),
            "a number in field variables overflows");
}

TEST(MapJson, RefusesSizesWhoseSumCouldOverflow) {
  BlockMap map = test::SampleMap();
  map.variables[0].blocks.assign(257, {.name = "w", .size_elements = int64_t{1} << 50});
  EXPECT_EQ(Refusal(BlockMapJson(map)),
            "field variables[0].blocks[256].size takes the total past 2^58");
}

TEST(MapJson, RefusesANewerVersionWhateverItsFields) {
  EXPECT_EQ(Refusal(R"({"variables": [{"name": 5}], "format_version": 2})"),
            "format_version 2 is newer than 1, which this blockmap reads; upgrade blockmap");
}

TEST(MapJson, RefusesOtherFiles) {
  for (const char* text : {"[[{}]]", "7", "{}", R"({"format": "onnx", "format_version": 9})"}) {
    EXPECT_THAT(Refusal(text), StartsWith("not a block map")) << text;
  }
  EXPECT_EQ(Refusal(""), "the file is empty");
  EXPECT_EQ(Refusal(SampleWith(R"("rate")", "rate")), "not valid JSON at line 6");
}

TEST(MapJson, SaysThatAMapIsCutWhereverItIs) {
  const std::string text = StoredSample();
  for (size_t size = 1; size + 1 < text.size(); ++size) {
    ASSERT_EQ(Refusal(text.substr(0, size)), "the JSON is cut short") << size;
  }
}

}  // namespace
}  // namespace blockmap
