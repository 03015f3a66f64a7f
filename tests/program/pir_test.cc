// Reading PIR, planning it, and writing the trainer's program as PIR again.
#include <gmock/gmock.h>

#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "blockmap/transpile.h"
#include "plan/codec/codec.h"
#include "plan/folder.h"
#include "tests/support/damage.h"
#include "tests/support/locations.h"
#include "tests/support/plans.h"
#include "transpiler/pipeline.h"
#include "transpiler/verify/verify.h"

namespace blockmap::test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

std::string PirText(const std::string& name) {
  return ReadFile(FixturePath("pir_table/" + name + ".json")).value();
}

absl::StatusOr<Plan> PlanOfPir(const std::string& main, const std::string& startup,
                               const TranspileOptions& options = SmallBlocks(2)) {
  const absl::StatusOr<Program> read_main = ParseProgram(main);
  if (!read_main.ok()) return read_main.status();
  const absl::StatusOr<Program> read_startup = ParseProgram(startup);
  if (!read_startup.ok()) return read_startup.status();
  return MakePlan(*read_main, *read_startup, options);
}

std::string PirRefusal(const std::string& from, const std::string& to) {
  const std::string main = absl::StrReplaceAll(PirText("main"), {{from, to}});
  return std::string(PlanOfPir(main, PirText("startup")).status().message());
}

TEST(Pir, TheUpdateIsFoundByDataFlowAndBecomesOurOps) {
  const Plan plan = PlanOfPir(PirText("main"), PirText("startup")).value();
  EXPECT_THAT(Verify(plan), IsEmpty());
  ASSERT_EQ(plan.map.variables.size(), 2);
  for (const Variable& variable : plan.map.variables) {
    EXPECT_EQ(variable.pull_rows, variable.name == "table");
  }
  EXPECT_THAT(plan.map.warnings, IsEmpty());
  EXPECT_THAT(Listing(plan.pservers[0].main),
              AllOf(HasSubstr("blockmap_reduce"), HasSubstr("adagrad"), Not(HasSubstr("pd_op"))));
  EXPECT_THAT(Listing(plan.trainers[0].main),
              AllOf(HasSubstr("blockmap_pull_rows"), HasSubstr("blockmap_sum_over_trainers"),
                    HasSubstr("pd_op.if"), Not(HasSubstr("adagrad"))));
}

TEST(Pir, APlanIsReadBackSoundAndCanBeWrittenAgain) {
  const ScratchFolder scratch;
  Plan plan = PlanOfPir(PirText("main"), PirText("startup")).value();
  for (const char* folder : {"first", "second"}) {
    ASSERT_TRUE(WritePlan(plan, scratch / folder).ok());
    EXPECT_TRUE(exists(scratch / folder / "trainer.json"));
    EXPECT_THAT(VerifyPlan(scratch / folder).value(), IsEmpty());
    plan = ReadPlan(scratch / folder).value();
  }
  EXPECT_EQ(ReadFile(scratch / "first/trainer.json").value(),
            ReadFile(scratch / "second/trainer.json").value());

  Plan other = RealPlan("sgd_v2", 2);
  ASSERT_TRUE(WritePlan(other, scratch / "first").ok());
  EXPECT_FALSE(exists(scratch / "first/trainer.json"));
}

TEST(Pir, AFileThatAnEditorHasSavedGivesTheSamePlan) {
  const std::string main = PirText("main");
  const std::string edited =
      "\xEF\xBB\xBF" + absl::StrReplaceAll(main, {{R"(,")", ",\r\n  \""}, {R"({")", "{\r\n\t\""}});
  EXPECT_EQ(AllBytes(PlanOfPir(edited, PirText("startup")).value()),
            AllBytes(PlanOfPir(main, PirText("startup")).value()));
}

TEST(Pir, WhatCannotBeReadOrRunIsRefusedByName) {
  EXPECT_THAT(PirRefusal(R"("version":4)", R"("version":5)"), HasSubstr("version 5 of PIR"));
  EXPECT_THAT(PirRefusal(R"("1.sqrt")", R"("1.cbrt")"),
              ContainsRegex("cannot run op 'pd_op.cbrt', which is part of the update of '"));
  EXPECT_THAT(PirRefusal(R"("1.adagrad_")", R"("1.sgd_")"),
              HasSubstr("'pd_op.sgd_' has 5 operands"));
  EXPECT_THAT(PirRefusal(R"("1.sqrt")", R"("1.all_reduce")"), HasSubstr("already transpiled"));
  EXPECT_THAT(PirRefusal(R"("I":[{"%":)", R"("I":[{"%":9999)"), HasSubstr("no earlier op makes"));
  const std::string main = PirText("main");
  EXPECT_THAT(PlanOfPir(main.substr(0, 999), main).status().message(), HasSubstr("cut short"));
  EXPECT_THAT(PlanOfPir(PirText("startup"), main).status().message(), HasSubstr("swapped"));
}

TEST(Pir, ADamagedFileIsRefusedOrGivesAPlanThatCanBeReadBack) {
  const char* const more = std::getenv("BLOCKMAP_SEEDS");
  const int seeds = more == nullptr ? 1500 : std::stoi(more);
  const std::array<std::string, 2> clean = {PirText("main"), PirText("startup")};
  int planned = 0;
  for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    std::mt19937_64 random(seed);
    std::array<std::string, 2> texts = clean;
    for (int edit = 0; edit <= seed % 3; ++edit) {
      std::string& text = texts.at(random() % 5 == 0 ? 1 : 0);
      text = DamageJson(random, text);
    }
    const absl::StatusOr<Plan> plan =
        PlanOfPir(texts[0], texts[1], SmallBlocks(2, seed % 4 == 0 ? Mode::kAsync : Mode::kSync));
    EXPECT_TRUE(plan.ok() || absl::IsInvalidArgument(plan.status())) << plan.status();
    if (!plan.ok()) continue;
    // The command writes a plan while it verifies it.
    const std::string written = SerializeProgram(plan->trainers[0].main);
    SerializeProgram(plan->trainers[0].startup);
    if (!Verify(*plan).empty()) continue;
    ++planned;
    EXPECT_EQ(ParseProgram(written).status(), absl::OkStatus());
  }
  EXPECT_GT(planned, seeds / 20);
}

}  // namespace
}  // namespace blockmap::test
