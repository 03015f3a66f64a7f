// The reports that are made from a map or a program in memory.
#include "base/text.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "absl/strings/str_split.h"
#include "plan/map_json.h"
#include "plan/map_text.h"
#include "plan/program/print.h"
#include "tests/report/sample_map.h"
#include "transpiler/report/diff.h"
#include "transpiler/report/html.h"
#include "transpiler/report/lookup.h"

namespace blockmap {
namespace {

using test::SampleMap;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;

TEST(Table, ShowsEverything) {
  EXPECT_EQ(BlockMapTable(SampleMap()), R"(Block map 0123456789abcdef
  model      fedcba9876543210
  job        3 pservers, 2 trainers, sync, balanced, native
  loss       cost, a mean
  served     4 variables in 6 blocks, 56 elements, 240 B
  imbalance  1.8214 (fullest pserver / mean), lower bound 1.0714
  idle       pserver 2

Warnings
  the rate is set from outside

Pservers
  pserver  blocks  elements  bytes   memory  endpoint
        0       3        34  136 B  2.0 KiB  a:1
        1       3        22  104 B    600 B  b:2
        2       0         0    0 B      0 B  [::1]:3 (idle)

Variables
  blocks  bytes  type     shape    push   pull  variable
       2   96 B  float32  [6, 4]   all    all   w
       1   32 B  float64  [4]      all    all   b
       2   80 B  float32  [10, 2]  rows   all   emb
       1   32 B  float32  [4, 2]   never  rows  words

Blocks
  id  rows  offset  size  bytes  pserver  block
   0   0-3       0    16   64 B        0  w.block0
   1   4-5      16     8   32 B        1  w.block1
   2   0-3       0     4   32 B        1  b
   3   0-4       0    10   40 B        0  emb.block0
   4   5-9      10    10   40 B        1  emb.block1
   5   0-3       0     8   32 B        0  words

Left whole
  it is small:
    b

Pulled whole
  its ids depend on 'w':
    emb

Other persistables
  state, cut with its parameter:
    w_m1  w_m2
  replicated, whole on each pserver that needs it:
    rate
  frozen, never written after startup:
    words
  trainer, kept by each trainer for itself:
    hits  reader
)");
}

TEST(Table, HasNoImbalanceWithoutElements) {
  const BlockMap map{.pservers = {"a:1", "b:2"},
                     .variables = {{.name = "w", .shape = {3, 0}, .blocks = {{0, "w", 0, 0, 0}}}}};
  EXPECT_THAT(BlockMapTable(map), HasSubstr("1.0000 (fullest pserver / mean), lower bound 1.0000"));
  EXPECT_THAT(BlockMapTable(map), HasSubstr("   0  none       0     0    0 B        0  w\n"));
}

TEST(Reports, KeepHostileNamesOnTheirLine) {
  const BlockMap map = test::HostileMap();
  BlockMap swapped = map;
  for (Variable& variable : swapped.variables) variable.blocks[0].pserver = 1;
  for (const std::string& text : {BlockMapTable(map), DiffText(map, swapped)}) {
    for (const std::string& name : test::HostileNames()) {
      EXPECT_THAT(text, HasSubstr("  " + QuoteIfOdd(name) + "\n"));
    }
    EXPECT_THAT(text, Not(HasSubstr("\nlines")));
    EXPECT_THAT(text, Not(HasSubstr("block map: {")));
    EXPECT_TRUE(std::ranges::none_of(text, [](uint8_t c) { return c < ' ' && c != '\n'; }));
  }
}

TEST(Html, HoldsTheMapAsInertData) {
  BlockMap map = test::HostileMap();
  const std::string page = BlockMapHtml(map);
  const std::vector<std::string> parts = absl::StrSplit(page, R"(type="application/json">)");
  ASSERT_EQ(parts.size(), 2);
  map.persistables.clear();
  EXPECT_EQ(ParseBlockMap(parts[1].substr(0, parts[1].find('<'))).value(), map);
  for (const char* outside : {"src=", "href=", "url(", "innerHTML"}) {
    EXPECT_THAT(page, Not(HasSubstr(outside)));
  }
}

std::string Answer(const BlockMap& map, const std::string& name, std::optional<int64_t> row) {
  const absl::StatusOr<std::string> answer = LookUp(map, name, row);
  return answer.ok() ? *answer : answer.status().ToString();
}

TEST(LookUp, FindsTheOwnerOnEitherSideOfACut) {
  EXPECT_EQ(Answer(SampleMap(), "w", 3),
            "row 3 of w is on pserver 0 (a:1), as row 3 of block w.block0 (id 0, rows 0-3)\n");
  EXPECT_EQ(Answer(SampleMap(), "w", 4),
            "row 4 of w is on pserver 1 (b:2), as row 0 of block w.block1 (id 1, rows 4-5)\n");
  EXPECT_EQ(Answer(SampleMap(), "w", 6),
            "INVALID_ARGUMENT: 'w' has 6 rows, counted from 0, so there is no row 6");
}

TEST(LookUp, ListsBlocksWithoutARow) {
  EXPECT_EQ(Answer(SampleMap(), "b", {}), R"(b: float64 [4] in 1 block
  id  rows  offset  size  bytes  pserver  block
   2   0-3       0     4   32 B        1  b
Left whole: it is small
)");
}

TEST(LookUp, ExplainsOtherNames) {
  const BlockMap map = SampleMap();
  EXPECT_EQ(Answer(map, "w_m2", 5), "w_m2 is cut with w\n" + Answer(map, "w", 5));
  EXPECT_EQ(Answer(map, "w@GRAD", 5), "w@GRAD is cut with w\n" + Answer(map, "w", 5));
  EXPECT_EQ(Answer(map, "hits", 0), "hits has no blocks: each trainer keeps its own\n");
  EXPECT_EQ(Answer(map, "word", 0),
            "INVALID_ARGUMENT: the map has no variable 'word'; the nearest name is 'words'");
}

TEST(LookUp, ScalarHasOneRowAndAGapHasNoOwner) {
  BlockMap map = SampleMap();
  map.variables[1].shape = {};
  map.variables[1].blocks[0].size_elements = 1;
  map.variables[0].blocks.pop_back();
  EXPECT_THAT(Answer(map, "b", 0), HasSubstr("is on pserver 1"));
  EXPECT_THAT(Answer(map, "w", 4), HasSubstr("FAILED_PRECONDITION: no block holds row 4 of 'w'"));
}

TEST(Diff, SaysWhyFingerprintsDiffer) {
  BlockMap after = SampleMap();
  after.fingerprint = "1111111111111111";
  after.variables[2].own_rate = 0.125;
  EXPECT_THAT(DiffText(SampleMap(), after), testing::ContainsRegex("because of +table rules\n"));
  after.model_fingerprint = "2222222222222222";
  after.mode = after.mode == Mode::kSync ? Mode::kAsync : Mode::kSync;
  EXPECT_THAT(DiffText(SampleMap(), after), HasSubstr(" model, mode, table rules\n"));
}

TEST(Diff, ListsWhatMovesAndWhatChanged) {
  BlockMap after = SampleMap();
  after.fingerprint = "1111111111111111";
  after.pservers[1] = "c:9";
  after.variables[0].blocks = {{0, "", 0, 4, 0}, {1, "", 4, 4, 2}, {2, "", 8, 16, 2}};
  after.variables[1].name = "bias";
  after.variables[2].shape = {5, 4};
  after.variables[3].blocks = {{0, "", 0, 4, 0}, {0, "", 4, 4, 0}};
  EXPECT_EQ(DiffText(SampleMap(), after), R"(Settings
  fingerprint  0123456789abcdef -> 1111111111111111
  because of   layout
  imbalance    1.8214 -> 1.1786
  pserver 1    b:2 -> c:9

Variables
  removed   b: float64 [4]
  reshaped  emb: float32 [10, 2] -> float32 [5, 4]
  recut     words: 1 -> 2 blocks, with the same owners
  added     bias: float64 [4]

Moves
  rows  offset  size  from  to  bytes  with state  variable
   1-3       4    12     0   2   48 B       144 B  w
   4-5      16     8     1   2   32 B        96 B  w

Traffic, with state
  pserver  gives   gets
        0  144 B    0 B
        1   96 B    0 B
        2    0 B  240 B

2 ranges of 1 variable move: 80 B of parameters, 240 B with their state.
)");
}

TEST(Diff, EqualMapsAndBrokenOnes) {
  BlockMap after = SampleMap();
  EXPECT_EQ(DiffText(SampleMap(), after), "Nothing moves.\n");
  std::ranges::reverse(after.variables[0].blocks);
  EXPECT_EQ(DiffText(SampleMap(), after), "Nothing moves.\n");
  after.variables[0].blocks[0].offset_elements = 17;
  EXPECT_THAT(DiffText(SampleMap(), after), HasSubstr("broken  w: its blocks leave a gap"));
}

TEST(Diff, CountsTheElementsThatChangeOwnerForEveryPairOfLayouts) {
  constexpr int kElements = 4;
  constexpr int kLayouts = 81;  // A digit in base 3 for each element's owner.
  const auto layout = [](int code) {
    BlockMap map{.pservers = {"a", "b", "c"},
                 .variables = {{.name = "v", .shape = {kElements}, .dtype = "float32"}}};
    std::vector<Block>& blocks = map.variables[0].blocks;
    for (int i = 0; i < kElements; ++i, code /= 3) {
      if (blocks.empty() || blocks.back().pserver != code % 3) {
        blocks.push_back({.offset_elements = i, .pserver = code % 3});
      }
      ++blocks.back().size_elements;
    }
    return map;
  };
  for (int a = 0; a < kLayouts; ++a) {
    for (int b = 0; b < a; ++b) {
      int bytes = 0;
      for (int digit = 1; digit < kLayouts; digit *= 3) {
        if (a / digit % 3 != b / digit % 3) bytes += 4;
      }
      ASSERT_THAT(DiffText(layout(a), layout(b)),
                  EndsWith(" " + BytesText(bytes) + " with their state.\n"));
    }
  }
}

TEST(Print, OpLeavesOutBookkeepingAndAbbreviates) {
  std::vector<int64_t> many(20);
  std::iota(many.begin(), many.end(), 0);
  const Op op{.type = "mix",
              .inputs = {{"X", {"a"}}, {"Bias", {}}, {"Y", {"b", "c\n"}}},
              .outputs = {{"Out", {"d@GRAD"}}},
              .attrs = {FloatAttr("scale", 0.1F), IntAttr("op_role", 2), BoolAttr("on", true),
                        StringAttr("op_device", "gpu"), StringAttr("act", ""),
                        LongsAttr("ids", many), BlockAttr("sub_block", 1)}};
  EXPECT_EQ(OpText(op),
            "mix(X=a, Y=[b, 'c\\n']) -> (Out=d@GRAD) {scale=0.1, on=true, act='', "
            "ids=[0, 1, 2, 3, 4, 5, 6, 7, ... 12 more], sub_block=block 1}");
}

TEST(Print, ProgramHasVersionStampVariablesAndOps) {
  Program program = EmptyProgramLike({});
  program.header.mutable_version()->set_version(2'006'002);
  program.header.mutable_blockmap_plan()->set_fingerprint("ab");
  program.header.mutable_blockmap_plan()->set_program("pserver_0");
  program.top().vars = {
      TensorVar("w", proto::VarType::FP32, Shape{2, 3}).WithPersistable(true),
      TensorVar("g h", proto::VarType::FP64, Shape{-1}, proto::VarType::SELECTED_ROWS)};
  const int inner = program.AddBlock(0);
  program.blocks[inner].ops = {{.type = "nop", .attrs = {IntAttr("op_role", 2)}}};
  EXPECT_EQ(ProgramText(program), R"(version: Paddle 2.6.2
stamp: pserver_0 of plan ab

block 0:
  var w: float32 [2, 3] persistable
  var 'g h': float64 [-1] selected_rows

block 1 in block 0:
  nop() -> () {op_role=2}
)");
}

}  // namespace
}  // namespace blockmap
