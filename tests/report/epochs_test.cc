// What the reports show of replicas, and of the epochs in a job's logs.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "plan/log_line.h"
#include "plan/map_json.h"
#include "plan/map_text.h"
#include "tests/report/sample_map.h"
#include "tests/support/process.h"
#include "transpiler/report/diff.h"
#include "transpiler/report/log_parse.h"
#include "transpiler/report/lookup.h"

namespace blockmap::test {
namespace {

using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;

BlockMap SampleWithout(int pserver) {
  std::vector<bool> is_present(3, true);
  is_present[pserver] = false;
  BlockMap map = MapInForce(SampleMapWithReplicas(), is_present);
  map.fingerprint = std::string(16, static_cast<char>('0' + pserver));
  return map;
}

std::string Started() { return BlockMapLogLine(SampleMapWithReplicas()); }
std::string Lost(int pserver, int64_t epoch, int64_t step = 17) {
  return BlockMapLogLine(SampleWithout(pserver),
                         {epoch, step, absl::StrCat("pserver ", pserver, " was lost")});
}
std::string Whole(int64_t epoch, const std::string& reason) {
  return BlockMapLogLine(SampleMapWithReplicas(), {epoch, 20, reason});
}

// Keys are the names of files, which give the roles.
Outcome InspectFolderOf(const std::map<std::string, std::vector<std::string>>& logs,
                        std::vector<std::string> flags = {}) {
  const ScratchFolder folder;
  for (const auto& [name, lines] : logs) {
    const std::string role = (name[0] == 's' ? "pserver " : "trainer ") + name.substr(10);
    std::string text;
    for (const std::string& line : lines) absl::StrAppend(&text, role, ": ", line, "\n");
    EXPECT_TRUE(WriteFile(folder / name, text).ok());
  }
  flags.insert(flags.begin(), {"inspect", folder.path()});
  Outcome outcome = RunBlockmap(flags);
  absl::StrReplaceAll({{(folder / "").string(), ""}}, &outcome.out);
  return outcome;
}

TEST(EpochLine, WritesAndReadsTheStoredSample) {
  const std::string stored =
      ReadFile(SourcePath("tests/fixtures/formats/log_line_v1_epoch.txt")).value();
  EXPECT_EQ("2025-01-02T03:04:05.678Z pserver 1: " + Lost(0, 2) + "\n", stored);
  std::vector<Sighting> found;
  FindBlockMaps(stored, [&](Sighting each) { found.push_back(std::move(each)); });
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].epoch, (EpochNote{2, 17, "pserver 0 was lost"}));
  EXPECT_THAT(found[0].map.value().map.variables[0].blocks[1].replicas, ::testing::ElementsAre(2));
}

TEST(EpochLine, ComesBackWithAnyReasonAndIsNeverWholeWhenCut) {
  for (const std::string& reason : HostileNames()) {
    std::vector<Sighting> found;
    FindBlockMaps(Whole(3, reason), [&](Sighting each) { found.push_back(std::move(each)); });
    ASSERT_EQ(found.size(), 1);
    EXPECT_EQ(found[0].epoch.value().reason, reason);
  }
  const std::string line = Lost(0, 2);
  for (size_t size = kLogFingerprint.size(); size < line.size(); ++size) {
    EXPECT_TRUE(
        FindBlockMaps(line.substr(0, size), [](const Sighting& each) { EXPECT_NE(each.cut, ""); }));
  }
}

TEST(EpochsInLogs, ShowWhatMovedWhenAndWhy) {
  const Outcome outcome = InspectFolderOf(
      {{"serverlog.0", {Started(), Whole(4, "pserver 0 is back")}},
       {"serverlog.1", {Started(), Lost(0, 2), Whole(4, "pserver 0 is back")}},
       {"serverlog.2", {Started(), Lost(0, 2)}},
       {"workerlog.0", {Started(), Lost(0, 2), Started(), Whole(5, "trainer 0 was replaced")}}});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, HasSubstr(R"(
Epoch 2, after 17 steps: pserver 0 was lost
  plan 0000000000000000, 3 variables in 5 blocks on 3 pservers
  serverlog.1 line 2 (pserver 1)
  serverlog.2 line 2 (pserver 2)
  workerlog.0 line 2 (trainer 0)

What changed in epoch 2
  elements with another first owner: 26; copied to a new owner: 0
  w (0, 16): pserver 0+1 -> 1
  emb (0, 10): pserver 0+1 -> 1

Epoch 4, after 20 steps: pserver 0 is back
)"));
  EXPECT_THAT(outcome.out, HasSubstr("copied to a new owner: 26\n  w (0, 16): pserver 1 -> 0+1\n"));
  EXPECT_THAT(outcome.out, EndsWith("What changed in epoch 5\n  nothing moved\n\n"
                                    "11 block map lines in 4 logs: all agree.\n"));
}

TEST(EpochsInLogs, TwoMapsForOneEpochDisagree) {
  const Outcome outcome = InspectFolderOf({{"serverlog.0", {Started(), Lost(1, 2)}},
                                           {"serverlog.1", {Started(), Lost(0, 2)}},
                                           {"workerlog.0", {Started(), Started(), Lost(0, 2)}}});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out,
              HasSubstr("Epoch 2 with another map, after 17 steps: pserver 1 was lost\n"
                        "  plan 1111111111111111, 3 variables in 5 blocks on 3 pservers\n"
                        "  serverlog.0 line 2"));
  EXPECT_THAT(outcome.out, HasSubstr("owners of 'w': block 0 (0, 16) is on pserver 0, not 1"));
}

TEST(EpochsInLogs, CountFromOneAgainAfterARestart) {
  std::map<std::string, std::vector<std::string>> logs = {
      {"serverlog.0", {Started(), Started(), Lost(1, 2, 30)}},
      {"serverlog.1", {Started(), Lost(0, 2), Started()}},
      {"workerlog.0", {Started(), Lost(0, 2), Started(), Lost(1, 2, 30)}},
      {"workerlog.1", {Started(), Started(), Lost(1, 2, 30)}}};
  const Outcome outcome = InspectFolderOf(logs, {"--variable", "b"});
  EXPECT_EQ(outcome.status, 0) << outcome.out;
  EXPECT_THAT(outcome.out, HasSubstr("Epoch 2 of run 1, after 17 steps: pserver 0 was lost"));
  EXPECT_THAT(outcome.out, HasSubstr("Epoch 2 of run 2, after 30 steps: pserver 1 was lost"));
  EXPECT_THAT(outcome.out, HasSubstr("In epoch 2, b: 1 block"));
  EXPECT_EQ(
      InspectFolderOf({{"workerlog.0", logs["workerlog.0"]}, {"workerlog.1", logs["workerlog.1"]}})
          .status,
      0);
  logs["workerlog.1"].back() = Lost(2, 2, 30);
  EXPECT_EQ(InspectFolderOf(logs).status, 1);
}

TEST(EpochsInLogs, AJobMayGrowFailToGrowAndStartAgainOnItsLastMap) {
  BlockMap larger = SampleMapWithReplicas();
  larger.pservers.emplace_back("d:4");
  larger.variables[1].blocks[0].pserver = 3;
  const std::string resized = BlockMapLogLine(larger, {2, 9, "resized from 3 to 4 pservers"});
  const Outcome outcome =
      InspectFolderOf({{"serverlog.0", {Started(), resized, BlockMapLogLine(larger)}},
                       {"serverlog.3", {resized, BlockMapLogLine(larger)}},
                       {"serverlog.4", {}}});
  EXPECT_EQ(outcome.status, 0) << outcome.out;
  EXPECT_THAT(outcome.out, HasSubstr("  pservers: 3 -> 4\n  b (0, 4): pserver 1+2 -> 3+2\n"));
  EXPECT_EQ(InspectFolderOf({{"serverlog.0", {Started(), resized}}, {"serverlog.2", {}}}).status,
            1);
}

// A script plans anew when it starts again, so its map is not that of the resize.
class RestartsInLogs : public ::testing::Test {
 protected:
  static BlockMap Larger(char fingerprint) {
    BlockMap map = SampleMapWithReplicas();
    map.fingerprint = std::string(16, fingerprint);
    map.pservers.emplace_back("d:4");
    map.variables[1].blocks[0].pserver = 3;
    return map;
  }
  void ExpectAgreement() const {
    const Outcome outcome = InspectFolderOf(logs_);
    EXPECT_EQ(outcome.status, 0) << outcome.out;
  }
  void ExpectDisagreement(const std::string& log, const std::vector<std::string>& lines) const {
    auto logs = logs_;
    logs[log] = lines;
    const Outcome outcome = InspectFolderOf(logs);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.out, EndsWith("the maps disagree.\n"));
  }

  const std::string first_ = Started();
  const std::string resized_ = BlockMapLogLine(Larger('a'), {2, 9, "resized from 3 to 4 pservers"});
  const std::string second_ = BlockMapLogLine(Larger('b'));
  std::map<std::string, std::vector<std::string>> logs_ = {
      {"serverlog.0", {first_, first_, resized_, second_}},
      {"serverlog.1", {first_, first_, resized_, second_}},
      {"serverlog.3", {resized_, second_}},
      {"workerlog.0", {first_, first_, resized_, first_, second_}},
      {"workerlog.1", {first_, first_, resized_, second_}}};
};

TEST_F(RestartsInLogs, AJobMayStartAgainWithAMapOfNoEpoch) {
  const Outcome outcome = InspectFolderOf(logs_, {"--variable", "b"});
  EXPECT_EQ(outcome.status, 0) << outcome.out;
  EXPECT_THAT(outcome.out, HasSubstr("started again with another map\n  map 2 after map 1\n"));
  EXPECT_THAT(outcome.out, Not(HasSubstr("differs")));
  EXPECT_THAT(outcome.out, HasSubstr("In map 2, b: 1 block"));
}

TEST_F(RestartsInLogs, APserverHasNoPartInAStartWithoutIt) {
  for (auto& [name, lines] : logs_) {
    if (name != "serverlog.3") lines.push_back(first_);
  }
  ExpectAgreement();
}

TEST_F(RestartsInLogs, ALogMayEndOrBeginAtTheRestart) {
  logs_["workerlog.0"] = {second_};
  logs_["workerlog.1"].pop_back();
  ExpectAgreement();
}

TEST_F(RestartsInLogs, OneProcessThatStartsWithAnotherMapDisagrees) {
  const std::string other = BlockMapLogLine(Larger('c'));
  for (const char* log : {"serverlog.0", "serverlog.1", "workerlog.1"}) {
    SCOPED_TRACE(log);
    ExpectDisagreement(log, {first_, first_, resized_, other});
    ExpectDisagreement(log, {first_, first_, resized_, first_});
    ExpectDisagreement(log, {first_, first_, resized_, BlockMapLogLine(Larger('a'))});
    ExpectDisagreement(log, {first_, other, resized_, second_});
    ExpectDisagreement(log, {first_, first_, resized_, second_, first_});
  }
  ExpectDisagreement("serverlog.3", {resized_, other});
}

TEST(ReplicasInReports, TheTableAndLookupsShowThem) {
  const BlockMap map = SampleMapWithReplicas();
  EXPECT_THAT(BlockMapTable(map), HasSubstr("2 owners for each block\n"));
  EXPECT_THAT(BlockMapTable(map), HasSubstr("1+2  w.block1\n"));
  EXPECT_THAT(BlockMapTable(map), Not(HasSubstr("idle")));
  EXPECT_THAT(BlockMapTable(SampleWithout(0)), HasSubstr("but fewer for 3 blocks\n"));
  EXPECT_THAT(LookUp(map, "w", 5).value(), EndsWith("  with a replica on pserver 2 ([::1]:3)\n"));
  EXPECT_THAT(LookUp(map, "rate", {}).value(), EndsWith("first is 0, and the others are 1, 2\n"));
}

TEST(ReplicasInReports, OnlyWhatANewOwnerLacksMoves) {
  const std::string lost = DiffText(SampleMapWithReplicas(), SampleWithout(0));
  EXPECT_THAT(lost, HasSubstr("16     0+1      1  w\n"));
  EXPECT_THAT(lost, EndsWith("Nothing moves.\n"));
  const ScratchFolder epochs;
  ASSERT_TRUE(WriteFile(epochs / "2.json", BlockMapJson(SampleWithout(0))).ok());
  ASSERT_TRUE(WriteFile(epochs / "3.json", BlockMapJson(SampleMapWithReplicas())).ok());
  EXPECT_THAT(RunBlockmap({"diff", epochs / "2.json", epochs / "3.json"}).out,
              HasSubstr("3 ranges of 3 variables move: 136 B of parameters"));
  EXPECT_EQ(RunBlockmap({"inspect", epochs / "2.json"}).out, BlockMapTable(SampleWithout(0)));
}

}  // namespace
}  // namespace blockmap::test
