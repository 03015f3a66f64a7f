#include "base/json_reader.h"

#include <gmock/gmock.h>

#include "tests/support/long_text.h"

namespace blockmap::test {
namespace {

using Json = nlohmann::ordered_json;

std::string FaultOf(const std::string& text, const JsonOptions& options = {}) {
  return ReadJson(text, options).fault.value_or(JsonFault()).message;
}

TEST(JsonReader, KeepsValuesInTheirOrder) {
  const std::string text = R"({"z":[1,-2,0.5,"é",null,[],{}],"a":{"b":true,"a":{"":[[3]]}}})";
  const JsonDocument document = ReadJson(text);
  ASSERT_FALSE(document.fault);
  EXPECT_EQ(document.root.dump(), text);
}

TEST(JsonReader, HandsOverObjectsWithTheirPlace) {
  std::string places;
  const auto take = [&](std::span<const JsonStep> place, const Json& object) {
    for (const JsonStep& step : place) absl::StrAppend(&places, step.key, step.index, " ");
    places += "| ";
    return object.empty();
  };
  EXPECT_EQ(ReadJson(R"({"a":[7,{},{"b":{}}],"c":{"d":1}})", {.take = take}).root.dump(),
            R"({"a":[7],"c":{"d":1}})");
  EXPECT_EQ(places, "a0 1 | a0 2 b0 | a0 2 | c1 | ");
}

TEST(JsonReader, SaysWhereTheFirstValueEnds) {
  EXPECT_EQ(ReadJson(" {} {}", {.allows_more_text = true}).bytes, 3);
  EXPECT_EQ(FaultOf("{}\n{}"), "not valid JSON at line 2");
}

TEST(JsonReader, RefusesOnlyPastItsLimits) {
  EXPECT_EQ(FaultOf(R"({"a":[[1]]})", {.max_depth = 3}), "");
  EXPECT_EQ(FaultOf(R"({"a":[[[]]]})", {.max_depth = 3}), "field a is nested more than 3 deep");
  EXPECT_EQ(FaultOf(R"({"a":[1,2]})", {.max_values = 4}), "");
  EXPECT_EQ(FaultOf(R"({"a":[1,2,3]})", {.max_values = 4}),
            "field a goes past the limit of 4 values");
  EXPECT_THAT(FaultOf("{" + Repeated("\n", 5'000'000) + "x"), testing::HasSubstr("line breaks"));
}

TEST(JsonReader, WhatIsTakenCountsOnlyAsAnItem) {
  const JsonOptions options = {.max_values = 4,
                               .take = [](std::span<const JsonStep>, const Json&) { return true; }};
  const std::string four = Numbered(R"({"a":#,"b":0})", 4, ",");
  EXPECT_EQ(FaultOf("[" + four + "]", options), "");
  EXPECT_EQ(FaultOf("[" + four + ",{}]", options), "the JSON goes past the limit of 4 values");
}

TEST(JsonReader, FindsARepeatedKeyAmongFewOrMany) {
  for (const int count : {2, 1'000'000}) {
    EXPECT_EQ(FaultOf("{" + Numbered(R"("k#":0)", count, ",") + R"(,"k1":0})"),
              "the key 'k1' stands twice in one object");
  }
}

}  // namespace
}  // namespace blockmap::test
