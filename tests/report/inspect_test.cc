// Logs, and the two commands as a user runs them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "base/text.h"
#include "plan/codec/codec.h"
#include "plan/log_line.h"
#include "plan/map_json.h"
#include "plan/map_text.h"
#include "plan/program/print.h"
#include "tests/report/sample_map.h"
#include "tests/support/locations.h"
#include "tests/support/process.h"
#include "transpiler/report/log_scan.h"

namespace blockmap {
namespace {

using test::Outcome;
using test::SampleMap;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;

// Without its newline.
std::string Line(const std::string& role, const BlockMap& map = SampleMap()) {
  return absl::StrCat("2025-01-02T03:04:05.678Z ", role, ": ", BlockMapLogLine(map));
}

std::vector<Sighting> Scan(absl::string_view log, size_t piece = 4096) {
  std::vector<Sighting> sightings;
  LogScanner scanner([&](int64_t, Sighting found) { sightings.push_back(std::move(found)); });
  for (size_t at = 0; at < log.size(); at += piece) scanner.Feed(log.substr(at, piece));
  scanner.Finish();
  return sightings;
}

void ExpectOneWholeLine(const std::vector<Sighting>& sightings, const BlockMap& map = SampleMap()) {
  ASSERT_EQ(sightings.size(), 1);
  EXPECT_EQ(sightings[0].role, "pserver 0");
  ASSERT_EQ(sightings[0].cut, "");
  BlockMap logged = sightings[0].map.value().map;
  for (Variable& variable : logged.variables) variable.gradient = "not frozen";
  EXPECT_EQ(BlockMapLogLine(logged), BlockMapLogLine(map));
}

TEST(LogLine, WritesAndReadsTheStoredSample) {
  const std::string stored =
      ReadFile(test::SourcePath("tests/fixtures/formats/log_line_v1.txt")).value();
  EXPECT_EQ(Line("pserver 0") + "\n", stored);
  ExpectOneWholeLine(Scan(stored, 1));
}

TEST(LogLine, IsJoinedFromThePartsThatSrunLabels) {
  BlockMap map = SampleMap();
  map.variables[0].name = std::string(2500, 'w');
  const std::string line = Line("pserver 0", map);
  std::string log;
  for (size_t at = 0; at < line.size(); at += 1024) {
    absl::StrAppend(&log, " 3: ", line.substr(at, 1024), "\n10: another task's line\n");
  }
  ExpectOneWholeLine(Scan(log), map);
}

TEST(LogLine, HostileNamesComeBackAndForgeNothing) {
  ExpectOneWholeLine(Scan(Line("pserver 0", test::HostileMap())), test::HostileMap());
  for (const std::string& name : test::HostileNames()) {
    EXPECT_THAT(Scan(absl::StrCat("transpile: warning: ", Quote(name), " is unused")), IsEmpty());
  }
}

TEST(LogScan, SeesThroughWhatCollectorsAdd) {
  const std::string line = Line("pserver 0");
  const std::string head = line.substr(0, 100);
  const std::string tail = line.substr(100);
  for (const std::string& log : {
           "[pod/ps-0/main] " + line + "\n",
           " 12: " + line + "\r\r\n",
           "\x1B[36mps_1  |\x1B[0m " + line + "\x1B[0m\n",
           absl::StrReplaceAll(line, {{"block map", "\x1B[01;31m\x1B[Kblock map\x1B[m\x1B[K"}}),
           std::string("\0\xFF\x1B\n\0", 5) + line,
           absl::StrReplaceAll(line, {{" ", "\u00A0"}}),
           "10%\r20%\r" + line + "\r30%",
           std::string(3 << 20, '\0') + line,
           R"({"level": "info", "message": )" + JsonString(line) + "}\n",
           absl::StrCat("2025-01-02T03:04:05Z stderr P ", head, "\n2025-01-02T03:04:05Z stdout F x",
                        "\n2025-01-02T03:04:05Z stderr F ", tail, "\n"),
           absl::StrCat(R"({"log":)", JsonString(head), R"(,"stream":"stderr"})", "\n",
                        R"({"log":)", JsonString(tail + "\n"), R"(,"stream":"stderr"})", "\n"),
       }) {
    SCOPED_TRACE(log.substr(0, 60));
    ExpectOneWholeLine(Scan(log));
  }
}

TEST(LogScan, KeepsALineOfMegabytes) {
  BlockMap map = SampleMap();
  map.variables[0].blocks.assign(100'000, {.offset_elements = 123456, .size_elements = 654321});
  ExpectOneWholeLine(Scan(Line("pserver 0", map)), map);
}

TEST(LogScan, ALineCutAnywhereIsCutAndSparesTheNext) {
  const std::string line = Line("trainer 1", test::HostileMap());
  const size_t start = line.find(std::string(kLogFingerprint));
  for (size_t size = start + 1; size < line.size(); ++size) {
    SCOPED_TRACE(line.substr(0, size));
    for (const char* end : {"", "\r\n"}) {
      const std::vector<Sighting> alone = Scan(line.substr(0, size) + end);
      ASSERT_THAT(alone, testing::Not(IsEmpty()));
      ASSERT_EQ(alone[0].role, "trainer 1");
      ASSERT_NE(alone[0].cut, "");
    }
    const std::vector<Sighting> joined = Scan(line.substr(0, size) + Line("pserver 0"));
    ASSERT_THAT(joined, testing::Not(IsEmpty()));
    ExpectOneWholeLine({joined.back()});
    if (size > start + kLogFingerprint.size()) {
      ASSERT_NE(joined[0].cut, "");
    }
  }
}

TEST(LogScan, ALineWithoutItsBeginningIsCut) {
  const std::string line = Line("pserver 0");
  for (size_t lost = line.find(std::string(kLogFingerprint)) + 1; lost <= line.rfind(','); ++lost) {
    const std::vector<Sighting> sightings = Scan(line.substr(lost));
    ASSERT_EQ(sightings.size(), 1) << lost;
    EXPECT_EQ(sightings[0].cut, "at its beginning");
  }
}

TEST(LogScan, OwnersMustFitTheBlocks) {
  for (const char* owners : {"[[0], [1]", "[[0, 3], [1]", "[[0, 1]"}) {
    const std::string line = absl::StrReplaceAll(Line("pserver 0"), {{"[[0, 1], [1]", owners}});
    EXPECT_EQ(Scan(line).at(0).cut, "in the middle: its owners do not fit its blocks");
  }
}

TEST(LogScan, PaddlesOldLineGivesIndexesNotOffsets) {
  for (const char* line : {"block map: {'w': [(0L, 10200L), (1L, 9600L)]}",
                           "block map: {u'w': [(0, 10200), (1, 9600)]}",
                           "block map: {'w': [(0, 10200), (1, 9600)]}"}) {
    const LoggedMap logged = Scan(line).at(0).map.value();
    EXPECT_EQ(logged.form, LoggedMap::kFluid);
    EXPECT_EQ(logged.map.variables.at(0).blocks.at(1).offset_elements, 10200);
  }
  EXPECT_THAT(Scan(R"(  print("block map: {}".format(blocks)))"), IsEmpty());
}

class Commands : public testing::Test {
 protected:
  std::string File(const std::string& name, const std::string& bytes) {
    EXPECT_TRUE(WriteFile(folder_ / name, bytes).ok());
    return folder_ / name;
  }
  // With the folder's path taken out of what it prints.
  Outcome Blockmap(const std::vector<std::string>& arguments) {
    Outcome outcome = test::RunBlockmap(arguments);
    for (std::string* text : {&outcome.out, &outcome.err}) {
      absl::StrReplaceAll({{(folder_ / "").string(), ""}}, text);
    }
    return outcome;
  }
  void ExpectRefusal(const std::vector<std::string>& arguments, const std::string& message) {
    const Outcome outcome = Blockmap(arguments);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_EQ(outcome.out, "");
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }

  test::ScratchFolder folder_;
};

TEST_F(Commands, LogsThatAgree) {
  const Outcome outcome = Blockmap(
      {"inspect", File("s0", "hello\n" + Line("pserver 0") + "\n"), File("t0", Line("trainer 0"))});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.out, R"(Map 1: plan 0123456789abcdef, 3 variables in 5 blocks on 3 pservers
  s0 line 2 (pserver 0)
  t0 line 1 (trainer 0)

2 block map lines in 2 logs: all agree.
)");
}

TEST_F(Commands, LogsThatDisagreeAreComparedWithTheMajority) {
  BlockMap odd = SampleMap();
  odd.fingerprint = "1111111111111111";
  std::swap(odd.pservers[1], odd.pservers[2]);
  odd.variables[0].blocks = {{0, "", 0, 24, 0}};
  odd.variables[1].name = "bias";
  odd.variables[2].blocks[1].pserver = 2;
  const std::string line = Line("trainer 1");
  const Outcome outcome = Blockmap(
      {"inspect", File("s", Line("pserver 0", odd) + "\n" + Line("pserver 0") + "\n"),
       File("t", Line("trainer 0") + "\n" + line.substr(0, line.size() - 9)), File("none", "")});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(outcome.out, R"(Map 1: plan 0123456789abcdef, 3 variables in 5 blocks on 3 pservers
  s line 2 (pserver 0)
  t line 1 (trainer 0)

Map 2: plan 1111111111111111, 3 variables in 4 blocks on 3 pservers
  s line 1 (pserver 0)

Map 2 differs from map 1
  fingerprint: 1111111111111111, not 0123456789abcdef
  order of endpoints: pserver 1 is [::1]:3, not b:2
  blocks of 'w': 1 block, not 2; block 0 is (0, 24), not (0, 16)
  variable 'bias' is extra
  owners of 'emb': block 1 (10, 10) is on pserver 2, not 1
  variable 'b' is missing

Cut lines
  t line 2 (trainer 1) is cut after the name of variable 3, 'emb'

No block map line
  none

Several runs, whose maps may rightly differ, are in
  s

4 block map lines in 3 logs: the maps disagree; 1 line is cut; there is no block map line in 1 log.
)");
}

TEST_F(Commands, AFolderGivesTheLogsOfItsProcesses) {
  BlockMap other = SampleMap();
  other.fingerprint = "1111111111111111";
  std::filesystem::create_directories(folder_ / "run/attempt_0/1");
  ExpectRefusal({"inspect", folder_ / "run"}, "has no block_map.json, and no logs");
  File("run/attempt_0/1/stdout.log", "loss: 1\n");
  File("run/attempt_0/1/stderr.log", "[default1]:" + Line("trainer 1", other));
  EXPECT_THAT(Blockmap({"inspect", folder_ / "run"}).out, HasSubstr("in 1 log: it is whole"));

  File("serverlog.0", "[pod/job-0/main] " + Line("pserver 0"));
  File("workerlog.0", Line("trainer 0"));
  EXPECT_THAT(Blockmap({"inspect", folder_.path()}).out, HasSubstr("in 2 logs: all agree"));
  EXPECT_THAT(Blockmap({"diff", folder_.path(), folder_ / "run"}).out,
              HasSubstr("the layout is the same, so the model"));
  EXPECT_EQ(Blockmap({"diff", File("map.json", BlockMapJson(SampleMap())), folder_.path()}).out,
            "The maps are the same.\n");
  File("workerlog.1", "Killed\n");
  EXPECT_EQ(Blockmap({"inspect", folder_.path()}).status, 1);
}

TEST_F(Commands, EachFaultOfALogFailsAlone) {
  const std::string line = Line("pserver 0");
  for (const auto& [was, is] : {std::pair{"cdef'", "cdee'"},
                                {"'b:2'", "'b:3'"},
                                {"[[0, 1]", "[[1, 0]"},
                                {"(16, 8)", "(16, 9)"},
                                {"]}", ""},
                                {line.c_str(), "nothing"}}) {
    const std::string other = File("b", absl::StrReplaceAll(line, {{was, is}}));
    EXPECT_EQ(Blockmap({"inspect", File("a", line), other}).status, 1) << is;
  }
}

TEST_F(Commands, PaddlesOldLogsAgreeInAnyOrderOfNames) {
  const std::string gradients = "block map: {'w@GRAD': [(0L, 6L), (1L, 4L)]}\n";
  const std::string first =
      File("a", "block map: {'w': [(0L, 6L), (1L, 4L)], 'b': [(0L, 3L)]}\n" + gradients);
  const std::string second =
      File("b", "block map: {'b': [(0L, 3L)], 'w': [(0L, 6L), (1L, 4L)]}\n" + gradients);
  const Outcome outcome = Blockmap({"inspect", first, second});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out,
              StartsWith("Map 1: 2 variables in 3 blocks, in the form of Paddle 0.13"));
  EXPECT_EQ(Blockmap({"inspect", first, File("c", "block map: {'w': [(0L, 10L)]}")}).status, 1);
}

TEST_F(Commands, TellsMapsAndProgramsByTheirContents) {
  const std::string json = BlockMapJson(SampleMap());
  File("block_map.json", json);
  EXPECT_EQ(Blockmap({"inspect", folder_.path()}).out, BlockMapTable(SampleMap()));
  EXPECT_EQ(Blockmap({"inspect", File("map.log", json)}).out, BlockMapTable(SampleMap()));
  const std::string text = "# A comment.\nblocks { idx: 0 parent_idx: -1 ops { type: 'nop' } }";
  const Program program = ParseProgram(text).value();
  EXPECT_EQ(Blockmap({"inspect", File("text", text)}).out, ProgramText(program));
  EXPECT_EQ(Blockmap({"inspect", File("__model__", SerializeProgram(program))}).out,
            ProgramText(program));
}

TEST_F(Commands, AnswersForOneVariableAndWritesThePage) {
  const std::string map = File("block_map.json", BlockMapJson(SampleMap()));
  const std::string log = File("log", Line("pserver 0"));
  EXPECT_THAT(Blockmap({"inspect", map, "--variable", "emb", "--row", "5"}).out,
              StartsWith("row 5 of emb is on pserver 1"));
  EXPECT_THAT(Blockmap({"inspect", log, "--variable", "w"}).out,
              HasSubstr("      16     8        1  b:2\n"));
  for (const std::string& input : {map, log}) {
    const std::string page = File("page.html", "");
    EXPECT_EQ(Blockmap({"inspect", input, "--html", page}).status, 0);
    EXPECT_THAT(ReadFile(page).value(), HasSubstr(R"("offset": 16, "size": 8, "pserver": 1)"));
  }
}

TEST_F(Commands, DiffTakesPlansAndMaps) {
  BlockMap after = SampleMap();
  after.variables[1].blocks[0].pserver = 2;
  File("block_map.json", BlockMapJson(SampleMap()));
  const Outcome outcome = Blockmap({"diff", folder_.path(), File("b.json", BlockMapJson(after))});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, HasSubstr("1 range of 1 variable moves: 32 B of parameters"));
  ExpectRefusal({"diff", folder_.path(), folder_ / "absent"}, "'absent'");
}

TEST_F(Commands, RefusesWhatItCannotAnswer) {
  const std::string json = BlockMapJson(SampleMap());
  const std::string map = File("block_map.json", json);
  const std::string log = File("log", Line("pserver 0"));
  ExpectRefusal({"inspect", File("plain", "hello\n")}, "no block map line in plain");
  ExpectRefusal({"inspect", folder_ / "absent"}, "cannot read 'absent'");
  ExpectRefusal({"inspect", File("log.gz", "\x1F\x8B\x08")}, "'log.gz' is compressed");
  ExpectRefusal({"inspect", File("cut", json.substr(0, 99))}, "'cut': the JSON is cut short");
  ExpectRefusal({"inspect", log, map}, "'block_map.json' is not a log");
  ExpectRefusal({"inspect", map, "--row", "1"}, "--row needs --variable");
  ExpectRefusal({"inspect", log, "--variable", "w", "--row", "1"}, "logs give no shapes");
  ExpectRefusal({"inspect", folder_.path(), "--html", map}, "is an input");
  EXPECT_EQ(ReadFile(map).value(), json);
}

}  // namespace
}  // namespace blockmap
