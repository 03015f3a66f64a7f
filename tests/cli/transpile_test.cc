// `blockmap transpile` as a user runs it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>

#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/text.h"
#include "plan/codec/codec.h"
#include "tests/support/locations.h"
#include "tests/support/models.h"
#include "tests/support/plans.h"
#include "tests/support/process.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Key;
using Flags = std::map<std::string, std::string>;

std::map<std::string, std::string> Contents(const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    files[entry.path().lexically_relative(folder)] =
        entry.is_regular_file() ? ReadFile(entry.path()).value() : "";
  }
  return files;
}

int Occurrences(const std::string& text, const std::string& part) {
  return static_cast<int>(std::vector<std::string>(absl::StrSplit(text, part)).size()) - 1;
}

class TranspileCommand : public ::testing::Test {
 protected:
  TranspileCommand() { Use(FixturePrograms("sgd_v1")); }

  void Use(const ProgramPair& programs) {
    ASSERT_TRUE(WriteFile(main_, SerializeProgram(programs.main)).ok());
    ASSERT_TRUE(WriteFile(startup_, SerializeProgram(programs.startup)).ok());
  }

  // A flag whose value is empty is left out.
  Outcome Run(Flags flags = {}) {
    flags.insert({{"--startup", startup_}, {"--pservers", "2"}, {"--trainers", "2"}});
    flags.insert({"--out", plan_});
    std::vector<std::string> arguments = {"transpile", main_};
    for (const auto& [flag, value] : flags) {
      if (!value.empty()) arguments.insert(arguments.end(), {flag, value});
    }
    return RunBlockmap(arguments);
  }

  void ExpectRefused(const std::string& cause, const std::string& remedy, const Flags& flags = {}) {
    SCOPED_TRACE(cause);
    const auto before = Contents(out_.path());
    const Outcome outcome = Run(flags);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, ContainsRegex(cause + ".*" + remedy));
    EXPECT_EQ(outcome.out, "");
    EXPECT_TRUE(Contents(out_.path()) == before);
  }

  ScratchFolder in_;
  ScratchFolder out_;
  fs::path main_ = in_ / "main.pb";
  fs::path startup_ = in_ / "startup.pb";
  fs::path plan_ = out_ / "plan";
};

TEST_F(TranspileCommand, AnEmptyValueDoesNotPassForAFlagThatIsLeftOut) {
  const Outcome outcome = RunBlockmap({"transpile", main_, "--startup", startup_, "--pservers=1",
                                       "--trainers=1", "--out", plan_, "--table-config", ""});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("--table-config is empty"));
}

TEST_F(TranspileCommand, WritesAPlanAndLogsItsMap) {
  const Outcome outcome = Run();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("4 variables in 5 blocks on 2 pservers, verified"));
  EXPECT_THAT(outcome.err,
              ::testing::EndsWith(" block map: {'b': [(0, 320)], 'out_b': [(0, 1)], 'out_w': [(0, "
                                  "320)], 'w': [(0, 10560), (10560, 9920)]}\n"));
  EXPECT_THAT(Contents(plan_),
              ::testing::IsSupersetOf({Key("block_map.json"), Key("block_map.txt"),
                                       Key("trainer.pb"), Key("trainer_startup.pb"),
                                       Key("pserver_1.pb"), Key("pserver_1_startup.pb")}));
  EXPECT_EQ(RunBlockmap({"verify", plan_}).status, 0);
}

TEST_F(TranspileCommand, TheLibraryWritesAndLogsTheSame) {
  Use(FixturePrograms("global_norm_sparse_l2"));
  const Outcome outcome = Run();
  ::testing::internal::CaptureStderr();
  EXPECT_TRUE(Transpile(main_, startup_, {.pservers = "2", .trainers = 2}, out_ / "again").ok());
  const std::string log = ::testing::internal::GetCapturedStderr();
  EXPECT_EQ(log.substr(log.find(' ')), outcome.err.substr(outcome.err.find(' ')));
  EXPECT_TRUE(Contents(plan_) == Contents(out_ / "again")) << "two processes, the same bytes";
}

TEST_F(TranspileCommand, LogsWarningsAndIdlePservers) {
  Use(FixturePrograms("fed_rate"));
  const Outcome outcome = Run({{"--pservers", "8"}});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr("warning: the update reads 'rate'"));
  EXPECT_THAT(outcome.err, HasSubstr("idle pservers, which own no block: 5-7\n"));
}

TEST_F(TranspileCommand, RefusesAFileThatIsNoProgram) {
  const std::string bytes = ReadFile(main_).value();
  fs::resize_file(main_, bytes.size() / 2);
  ExpectRefused("main.pb': .*cut short", "serialize_to_string");
  ASSERT_TRUE(WriteFile(main_, "id,label\n1,0\n").ok());
  ExpectRefused("not a Paddle ProgramDesc", "serialize_to_string");
  fs::resize_file(main_, int64_t{1} << 31);  // A hole, which takes no space.
  ExpectRefused("past the limit of 2 GiB", "without call stacks");
  fs::remove(main_);
  ExpectRefused("main.pb'", "No such file");
  main_ = FixturePath("pir_json/main.json");
  ExpectRefused("main program is PIR", "two programs that were built together");
}

TEST_F(TranspileCommand, RefusesTheWrongProgramAndKeepsTheOldPlan) {
  ASSERT_EQ(Run().status, 0);
  ExpectRefused("no startup program", "--startup", {{"--startup", ""}});
  ExpectRefused("it is a main program", "default_startup_program", {{"--startup", main_}});
  const ProgramPair sgd = FixturePrograms("sgd_v1");
  Use({sgd.startup, sgd.main});
  ExpectRefused("swapped", "exchange them");
  Use({FixturePrograms("ema").main, sgd.startup});
  ExpectRefused("does not initialise", "built with this main program");
  Use(FixturePrograms("inference"));
  ExpectRefused("inference model", "after optimizer.minimize");
  ExpectRefused("inference model", "after optimizer.minimize", {{"--startup", ""}});
  Use(FixturePrograms("stock_trainer"));
  ExpectRefused("already transpiled", "one-process program");
  main_ = plan_ / "trainer.pb";
  ExpectRefused("already transpiled", "one-process program");
}

TEST_F(TranspileCommand, RefusesSizesThatAreUnknownOrOverflow) {
  Use(ModelPrograms({{{"w", {8, -1}}}}));
  ExpectRefused("'w' .*dimension 1 is unknown", "fixed shape");
  Use(ModelPrograms({{{"w", {1LL << 32, 1LL << 32}}}}));
  ExpectRefused("'w'.* overflows", "check its dimensions");
  Use(ModelPrograms({{{"v", {1LL << 50}}, {"w", {1LL << 50}}}}));
  ExpectRefused("total size overflows", "check their dimensions");
  Use(ModelPrograms({{{"w", {1LL << 50}}}}));
  ExpectRefused("overflows the limit of 2.62 bytes", "check", {{"--trainers", "65536"}});
}

TEST_F(TranspileCommand, RefusesBadFlags) {
  ExpectRefused("'a:1' is a duplicate", "its own host or port", {{"--pservers", "a:1,a:1"}});
  ExpectRefused("'a' is malformed", "HOST:PORT", {{"--pservers", "a"}});
  ExpectRefused("--trainers", "at least 1", {{"--trainers", "0"}});
  ExpectRefused("trainers", "from 1 to 65536", {{"--trainers", "4294967297"}});
  ExpectRefused("--mode", "sync,async", {{"--mode", "geo"}});
  ExpectRefused("--pserver-memory: '4G'", "4GiB", {{"--pserver-memory", "4G"}});
  ExpectRefused("needs [0-9]+ bytes", "least that would fit is 2 pservers",
                {{"--pservers", "1"}, {"--pserver-memory", "200KiB"}});
  ExpectRefused("cannot create", "main.pb", {{"--dump-dir", main_ / "dumps"}});
}

TEST_F(TranspileCommand, AnyNameStaysANameInEveryOutput) {
  ASSERT_EQ(Run().status, 0);
  const size_t file_count = Contents(out_.path()).size();
  const int table_lines = Occurrences(ReadFile(plan_ / "block_map.txt").value(), "\n");
  for (const std::string name : {"../../up", "two\nlines", "</script><b>", "it's \"w\" \\",
                                 "block map: {", "权重", "b.block0", "%s%n"}) {
    SCOPED_TRACE(name);
    ProgramPair programs = FixturePrograms("sgd_v1");
    Rename("w", name, programs);
    Rename("w@GRAD", name + "@GRAD", programs);
    Use(programs);
    const Outcome outcome = Run();
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(Contents(out_.path()).size(), file_count);
    EXPECT_EQ(ReadBlockMap(plan_).value().variables.back().name, name);
    EXPECT_EQ(Occurrences(outcome.err, "\n"), 1);
    EXPECT_EQ(Occurrences(outcome.err, "block map: "), 1);
    EXPECT_THAT(outcome.err, HasSubstr(Quote(name) + ": [(0, 10560), (10560, 9920)]"));
    EXPECT_EQ(Occurrences(ReadFile(plan_ / "block_map.txt").value(), "\n"), table_lines);
    EXPECT_EQ(RunBlockmap({"verify", plan_}).status, 0);
    ASSERT_EQ(RunBlockmap({"inspect", plan_, "--html", in_ / "page.html"}).status, 0);
    const std::string page = ReadFile(in_ / "page.html").value();
    EXPECT_EQ(Occurrences(page, "</script"), Occurrences(page, "<script"));
  }
}

TEST_F(TranspileCommand, DumpsEachPassAsText) {
  ASSERT_EQ(Run({{"--dump-dir", in_ / "dumps"}}).status, 0);
  auto dumps = Contents(in_ / "dumps");
  EXPECT_THAT(dumps, ElementsAre(Key("00-read.txt"), Key("01-split-step.txt"),
                                 Key("02-state-optimizer-maths.txt"),
                                 Key("03-expose-reductions.txt"), Key("04-lay-out.txt"),
                                 Key("05-insert-pulls.txt"), Key("06-compact-tables.txt"),
                                 Key("07-insert-pushes.txt"), Key("08-plan.txt")));
  EXPECT_EQ(Occurrences(dumps["06-compact-tables.txt"], "blockmap_push("), 0);
  EXPECT_EQ(Occurrences(dumps["07-insert-pushes.txt"], "blockmap_push("), 4);
  EXPECT_THAT(dumps["08-plan.txt"], HasSubstr("var w.block1: float32 [31, 320] persistable"));
}

}  // namespace
}  // namespace blockmap::test
