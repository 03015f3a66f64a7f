#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "plan/codec/codec.h"
#include "plan/op_traits.h"
#include "plan/program/dataflow.h"
#include "plan/program/edit.h"
#include "plan/program/print.h"
#include "tests/support/plans.h"
#include "tests/support/refusal.h"

namespace blockmap::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::string Bytes(const std::string& file) { return ReadFile(FixturePath(file)).value(); }
std::string Rewritten(const std::string& bytes) {
  return SerializeProgram(ParseProgram(bytes).value());
}
// As protobuf itself writes it, with fields in order of number.
std::string Canonical(const std::string& bytes) {
  proto::ProgramDesc desc;
  EXPECT_TRUE(desc.ParseFromString(bytes));
  return desc.SerializeAsString();
}

TEST(Codec, LosesNothingOfAnyFixture) {
  for (const std::string& fixture : FixtureNames()) {
    for (const char* file : {"/main.pb", "/startup.pb"}) {
      const std::string bytes = Bytes(fixture + file);
      EXPECT_TRUE(Canonical(Rewritten(bytes)) == Canonical(bytes)) << fixture << file;
    }
  }
}

TEST(Codec, ReadsTheTextOfEveryEraAsItsBinary) {
  for (const std::string era : {"sgd_v1", "sgd_v2", "sgd_v3"}) {
    for (const std::string& stem : {era + "/main", era + "/startup"}) {
      const std::string binary = Rewritten(Bytes(stem + ".pb"));
      const std::string text = Bytes(stem + ".txt");
      EXPECT_TRUE(Rewritten(text) == binary) << stem;
      const std::string from_windows = "\xEF\xBB\xBF" + absl::StrReplaceAll(text, {{"\n", "\r\n"}});
      EXPECT_TRUE(Rewritten(from_windows) == binary) << stem;
    }
  }
}

TEST(Codec, FieldsOfALaterPaddleReachThePlan) {
  proto::ProgramDesc desc;
  ASSERT_TRUE(desc.ParseFromString(Bytes("sgd_v1/main.pb")));
  const auto mark = [](auto& message, const char* text) {
    message.mutable_unknown_fields()->AddLengthDelimited(900, text);
  };
  proto::BlockDesc& block = *desc.mutable_blocks(0);
  mark(desc, "<program>");
  mark(block, "<block>");
  for (proto::VarDesc& var : *block.mutable_vars()) {
    mark(var, "<var>");
    mark(*var.mutable_type(), "<type>");
  }
  for (proto::OpDesc& op : *block.mutable_ops()) {
    mark(op, "<op>");
    mark(*op.mutable_outputs(0), "<slot>");
    proto::AttrDesc& attr = *op.add_attrs();
    attr.set_name("<attribute of a new type>");
    attr.mutable_unknown_fields()->AddVarint(proto::AttrDesc::kTypeFieldNumber, 99);
  }
  const std::string bytes = desc.SerializeAsString();
  EXPECT_TRUE(Canonical(Rewritten(bytes)) == bytes);

  const Plan plan =
      VerifiedPlan({ParseProgram(bytes).value(), FixturePrograms("sgd_v1").startup}, SmallBlocks(2))
          .value();
  const std::string trainer = SerializeProgram(plan.trainers[0].main);
  const std::string pserver = SerializeProgram(plan.pservers[1].main);
  EXPECT_TRUE(absl::StrContains(trainer, "<program>") && absl::StrContains(trainer, "<block>"));
  for (const char* kept : {"<var>", "<type>", "<op>", "<slot>", "<attribute of a new type>"}) {
    EXPECT_TRUE(absl::StrContains(trainer, kept) && absl::StrContains(pserver, kept)) << kept;
  }
}

TEST(Codec, ACutFileIsRefusedOrHasLostNothingThatMatters) {
  for (const std::string era : {"sgd_v1", "lamb_v2", "sgd_v3"}) {
    const ProgramPair whole = FixturePrograms(era);
    const std::string fingerprint = RealPlan(era, 2).map.fingerprint;
    const std::string bytes = Bytes(era + "/main.pb");
    int parsed = 0;
    for (size_t size = 0; size < bytes.size(); ++size) {
      const absl::StatusOr<Program> cut = ParseProgram(absl::string_view(bytes).substr(0, size));
      if (!cut.ok()) {
        ASSERT_TRUE(absl::IsInvalidArgument(cut.status())) << size;
        continue;
      }
      ++parsed;
      const absl::StatusOr<Plan> plan = VerifiedPlan({*cut, whole.startup}, SmallBlocks(2));
      if (cut->header.has_version()) {
        EXPECT_EQ(plan.value().map.fingerprint, fingerprint);
      } else {
        EXPECT_THAT(Refusal(plan), HasSubstr("cut short: it lacks the Paddle version"));
      }
    }
    EXPECT_GE(parsed, 1) << "a cut between two top-level fields is valid protobuf";
  }
}

TEST(Codec, ABuildFromSourceShowsItsEraByItsFields) {
  for (const std::string era : {"sgd_v1", "sgd_v2", "sgd_v3"}) {
    Program main = FixturePrograms(era).main;
    EXPECT_EQ(IsFromPaddle2OrLater(main), era != "sgd_v1");
    main.header.Clear();
    EXPECT_EQ(IsFromPaddle2OrLater(main), era != "sgd_v1");
  }
}

TEST(Codec, SaysWhatAForeignFileIs) {
  const auto why = [](const std::string& bytes) { return Refusal(ParseProgram(bytes)); };
  EXPECT_THAT(why(""), HasSubstr("is empty"));
  EXPECT_THAT(why("\x89PNG\r\n\x1a\n"), HasSubstr("not a Paddle ProgramDesc"));
  EXPECT_THAT(why("blocks {\n  idx: 0\n  oops"), HasSubstr("line 3"));
  EXPECT_THAT(why("{ // block 0\n  var x"), HasSubstr("print(program)"));
}

TEST(Codec, RefusesBlocksThatNoWalkCouldFollow) {
  const auto why = [](const std::string& top, const std::string& rest = "") {
    return Refusal(ParseProgram(absl::StrCat("blocks { idx: 0 parent_idx: -1 ", top, " } ", rest)));
  };
  const auto runs = [](int block) {
    return absl::StrCat(
        "ops { type: 'while' attrs { name: 'sub_block' type: BLOCK block_idx: ", block, " } }");
  };
  const std::string var = "vars { name: 'x' type { type: RAW } }";
  EXPECT_THAT(why(var + var), HasSubstr("declares 'x' twice"));
  EXPECT_THAT(why("vars { name: '\\377' type { type: RAW } }"), HasSubstr("not UTF-8"));
  EXPECT_THAT(why(runs(0)), HasSubstr("runs block 0"));
  EXPECT_THAT(why(runs(1)), HasSubstr("runs block 1"));
  EXPECT_THAT(why(runs(1) + runs(1), "blocks { idx: 1 parent_idx: 0 }"), HasSubstr("not its own"));
  EXPECT_THAT(why("", "blocks { idx: 1 parent_idx: 1 }"), HasSubstr("within an earlier block"));
  std::string nest;
  for (int block = 1; block <= kMaxNesting + 1; ++block) {
    absl::StrAppend(&nest, "blocks { idx: ", block, " parent_idx: ", block - 1, " }");
  }
  EXPECT_THAT(why("", nest), HasSubstr("limit of 64 levels"));
}

// `loop` reads `outer` and writes `state`, inside its block, where `hidden` is a local.
Program LoopProgram() {
  Program program;
  program.AddBlock(-1);
  const Var scalar = TensorVar("", proto::VarType::FP32, Shape{1});
  for (const char* name : {"outer", "hidden", "state"}) {
    program.top().vars.push_back(scalar.WithName(name));
  }
  for (const char* type : {"other_loop", "loop"}) {
    const int block = program.AddBlock(0);
    program.top().ops.push_back({.type = type, .attrs = {BlockAttr("sub_block", block)}});
  }
  program.blocks[2].vars = {scalar.WithName("hidden")};
  program.blocks[2].ops = {{"sum", {{"X", {"outer", "hidden"}}}, {{"Out", {"state"}}}}};
  return program;
}

TEST(Dataflow, AnOpUsesWhatItsBlocksUseOfTheOuterScope) {
  const Program program = LoopProgram();
  const Dataflow flow(program);
  const auto list = [](std::span<const int> ops) { return std::vector(ops.begin(), ops.end()); };
  EXPECT_THAT(list(flow.readers(flow.Find("outer"))), ElementsAre(1));
  EXPECT_THAT(list(flow.readers(flow.Find("hidden"))), ElementsAre());
  EXPECT_EQ(flow.WriterOf("state", 1), Dataflow::kNone);
  EXPECT_EQ(flow.WriterOf("state", 2), 1);
}

TEST(Edit, RemovingAnOpRemovesItsBlockAndRenumbersTheRest) {
  Program program = LoopProgram();
  KeepOps({false, true}, program);
  EXPECT_TRUE(CheckStructure(program).ok());
  EXPECT_THAT(ProgramText(program), ::testing::EndsWith(R"(
  loop() -> () {sub_block=block 1}

block 1 in block 0:
  var hidden: float32 [1]
  sum(X=[outer, hidden]) -> (Out=state)
)"));
}

TEST(Edit, NewNamesAvoidTheUsers) {
  Program program = LoopProgram();
  program.top().vars[0].name = "res.block1.w";
  EXPECT_EQ(NameMaker(program, program).BlockSuffix(1), ".block1");
  program.top().vars[0].name = "w.block1";
  program.top().vars[1].name = "w@blockmap.rows";
  EXPECT_EQ(NameMaker(program, program).BlockSuffix(1), ".block_1");
  EXPECT_EQ(NameMaker(program, program).Derived("w", "rows"), "w@blockmap_.rows");
}

}  // namespace
}  // namespace blockmap::test
