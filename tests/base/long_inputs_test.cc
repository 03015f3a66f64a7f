// Each reader on an input that is long in one way. Quadratic work would take many minutes on it.
#include <gmock/gmock.h>

#include "base/files.h"
#include "base/nearest.h"
#include "launcher/remote/host_file.h"
#include "launcher/tuner/state.h"
#include "plan/codec/codec.h"
#include "plan/map_json.h"
#include "plan/map_text.h"
#include "plan/profile.h"
#include "tests/support/locations.h"
#include "tests/support/long_text.h"
#include "tests/support/models.h"
#include "tests/support/refusal.h"
#include "transpiler/tables/config.h"
#include "transpiler/tables/configure.h"

namespace blockmap::test {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;

std::string MapWith(const std::string& fields) {
  return R"({"format_version": 1, "fingerprint": "f", "pservers": ["a:1"], )" + fields + "}";
}

TEST(LongInputs, AMapsUnknownListIsSkipped) {
  const std::string list = "[" + Repeated("{},", 2'000'000) + "{}]";
  EXPECT_TRUE(ParseBlockMap(MapWith(R"("variables": [], "later": )" + list)).ok());
  EXPECT_THAT(Refusal(ParseBlockMap(MapWith(R"("variables": )" + list))),
              StartsWith("field variables[0].name is missing"));
}

TEST(LongInputs, AShapeHasALimitInMapsAndProgramsAlike) {
  for (const size_t rank : {256, 257}) {
    const std::string variable =
        R"({"name": "w", "blocks": [], "shape": [)" + Repeated("1,", rank - 1) + "1]}";
    EXPECT_EQ(ParseBlockMap(MapWith(R"("variables": [)" + variable + "]")).ok(), rank == 256);
    const ProgramPair programs = ModelPrograms({{{"w", Shape(rank, 1)}}});
    EXPECT_EQ(ParseProgram(SerializeProgram(programs.main)).ok(), rank == 256);
  }
}

TEST(LongInputs, OneLongCellDoesNotWidenEveryLineOfATable) {
  BlockMap map = {.pservers = {"a:1"}, .variables = {1000, {.name = "w", .dtype = "float32"}}};
  map.variables[0].dtype = std::string(100'000, 'x');
  EXPECT_LT(BlockMapTable(map).size(), 200'000);
}

TEST(LongInputs, AConfigurationOfManyKeysOrItems) {
  EXPECT_THAT(Refusal(ParseTableConfigs(R"({"tables": [)" + Repeated("{},", 1'300'000) + "{}]}")),
              StartsWith("tables is a list"));
  EXPECT_EQ(
      ParseTableConfigs(R"({"tables": {)" + Numbered(R"("#":{})", 100'000, ",") + "}}")->size(),
      100'000);
  EXPECT_THAT(
      Refusal(ParseTableConfigs(R"({"tables": {}, )" + Numbered(R"("#":0)", 400'000, ",") + "}")),
      StartsWith("400000 faults:"));
}

TEST(LongInputs, ALongKeyIsNotRepeatedForEachValueBelowIt) {
  const std::string text = absl::StrCat(R"({"tables": {")", std::string(1'000'000, 't'), R"(": {)",
                                        Numbered(R"("#":0)", 1000, ","), "}}}");
  EXPECT_LT(Refusal(ParseTableConfigs(text)).size(), 20'000);
}

TEST(LongInputs, TheNearestOfManyNamesToALongOne) {
  std::vector<absl::string_view> known(100'000, "other");
  known[777] = "table";
  EXPECT_EQ(Nearest(Repeated("table_", 200'000), known), "table");
}

TEST(LongInputs, ThousandsOfTablesAreConfigured) {
  constexpr int kTables = 20'000;
  ModelSpec spec;
  for (int i = 0; i < kTables; ++i) {
    spec.parameters.push_back({absl::StrCat("t", i), {10, 2}, "momentum", /*is_table=*/true});
  }
  ProgramPair programs = ModelPrograms(spec);
  const std::string tables =
      Numbered(R"("t#": {"hashed": true, "optimizer": "adagrad", "initializer": ["constant", 1]})",
               kTables, ",");
  const NameMaker names(programs.main, programs.startup);
  const absl::StatusOr<TableRules> rules = ConfigureTables({}, R"({"tables": {)" + tables + "}}",
                                                           names, programs.main, programs.startup);
  ASSERT_TRUE(rules.ok()) << rules.status();
  EXPECT_EQ(rules->hashing.size(), kTables);
}

TEST(LongInputs, AProfileOfManyEntriesOrDeepOnes) {
  const std::string head =
      R"({"format": "blockmap-profile", "format_version": 1, "plan": "p", "trainer_steps": 1, )";
  const std::string entry =
      head + R"("tables": [{"name": "t", "rows": 100000, "ranges": [[#,1,5]]}]})";
  EXPECT_EQ(ParseProfile(Numbered(entry, 100'000, "\n"))->at("t").size(), 100'000);
  EXPECT_THAT(Refusal(ParseProfile(head + R"("tables": )" + std::string(1000, '['))),
              StartsWith("entry 1: field tables is nested more than 32 deep"));
}

TEST(LongInputs, ATunersStateOfManyTrials) {
  const std::string head = R"({"format": "blockmap-tuner-state", "format_version": 1, "trials": [)";
  EXPECT_THAT(Refusal(tuner::ParseState(head + Repeated("{},", 2'000'000) + "{}]}")),
              HasSubstr("trials[0].id is missing"));
}

TEST(LongInputs, AHostFileOfLongNames) {
  const std::string hosts = Numbered(std::string(1000, 'u') + "@node#", 4095, "\n");
  EXPECT_EQ(launcher::ParseHostFile(hosts)->size(), 4095);
  EXPECT_THAT(
      Refusal(launcher::ParseHostFile(hosts + "\n" + std::string(1000, 'u') + "@NODE7 dir=x")),
      HasSubstr("is listed already"));
}

}  // namespace
}  // namespace blockmap::test
