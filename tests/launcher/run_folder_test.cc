#include "launcher/local/run_folder.h"

#include <gmock/gmock.h>

#include <functional>
#include <sstream>

#include "absl/strings/str_replace.h"
#include "launcher/local/progress.h"
#include "tests/support/locations.h"
#include "tests/support/refusal.h"

namespace blockmap::launcher {
namespace {

using ::testing::HasSubstr;

void Put(const std::filesystem::path& path, const std::string& text) {
  ASSERT_TRUE(WriteFile(path, text).ok());
}

RunFolder NewRun(const std::filesystem::path& path) {
  RunFolder run = RunFolder::Claim(path).value();
  EXPECT_EQ(run.SetEarlierRunAside().value(), "");
  return run;
}

TEST(RunFolder, HoldsOneJobAtATime) {
  const test::ScratchFolder scratch;
  {
    const RunFolder first = NewRun(scratch / "a/run");
    EXPECT_THAT(test::Refusal(RunFolder::Claim(scratch / "a/../a/run/")),
                HasSubstr("another job is running"));
  }
  EXPECT_TRUE(RunFolder::Claim(scratch / "a/run").ok());
}

TEST(RunFolder, KeepsEveryEarlierRunAndLeavesTheUsersFiles) {
  const test::ScratchFolder scratch;
  const RunFolder run = NewRun(scratch.path());
  Put(scratch / "log/workerlog.notes", "mine");
  for (const std::string n : {"1", "2"}) {
    Put(run.weights(), n);
    Put(run.log(Role::kTrainer, 12), n);
    Put(run.metrics(Role::kPserver, 0), n);
    EXPECT_EQ(run.SetEarlierRunAside().value(), scratch / ("earlier/" + n));
  }
  for (const std::string file :
       {"weights.safetensors", "log/workerlog.12", "metrics/pserver_0.jsonl"}) {
    EXPECT_EQ(ReadFile(scratch / ("earlier/1/" + file)).value(), "1");
    EXPECT_EQ(ReadFile(scratch / ("earlier/2/" + file)).value(), "2");
    EXPECT_FALSE(exists(scratch / file));
  }
  EXPECT_TRUE(exists(scratch / "log/workerlog.notes"));
}

class Display : public ::testing::Test {
 protected:
  Display() {
    Put(run_.metrics(Role::kPserver, 0), R"({"event": "step", "ips": 900})"
                                         "\n");
    Put(run_.metrics(Role::kTrainer, 0),
        R"({"event": "step", "step": 5, "total_steps": 10, "loss": 1, "samples": 30, "eta_seconds": 61}
           {"event": "evaluation", "samples": 7, "eval_loss": null, "eval_accuracy": 0.5}
        )");
    Put(run_.metrics(Role::kTrainer, 1), R"({"event": "step", "step": 4, "loss": 5, "samples": 10})"
                                         "\n");
  }
  std::string Shown(std::optional<int> columns) {
    std::ostringstream out;
    Progress progress(run_, out);
    using enum Event::Kind;
    std::vector<Event> events = {{kProgress, "trainer 0", "step: 5/10"},
                                 {kProgress, "trainer 1", "step: 4/10"},
                                 {kProgress, "pserver 0", "step: 5"},
                                 {kInfo, "trainer 0", "hello"},
                                 {kInfo, "pserver 0", "no warning: waiting for a checkpoint"},
                                 {kWaiting, "pserver 0", "slow"},
                                 {kFailed, "trainer 0", "another's fault"},
                                 {kExit, "blockmap", "another's fault"}};
    std::erase_if(events, std::not_fn(Progress::Shows));
    progress.Refresh(events, columns);
    progress.Refresh({}, columns);
    progress.Finish();
    return absl::StrReplaceAll(out.str(), {{"1970-01-01T00:00:00.000Z", "T"}});
  }

  test::ScratchFolder scratch_;
  RunFolder run_ = NewRun(scratch_.path());
};

TEST_F(Display, IsPlainLinesWithoutATerminal) {
  EXPECT_EQ(Shown(std::nullopt),
            "T trainer 0: step: 5/10\nT trainer 0: hello\nT pserver 0: slow\n");
}

TEST_F(Display, IsOneLineThatFitsTheTerminal) {
  EXPECT_EQ(Shown(50),
            "\r\x1b[KT trainer 0: hello\nT pserver 0: slow\n"
            "[#####.....]  5/10  eta 00:01:01  loss 1.0000\n");
  EXPECT_THAT(Shown(80), HasSubstr("loss 1.0000  eval accuracy 0.5000\n"));
  EXPECT_THAT(Shown(200), HasSubstr("eval accuracy 0.5000  eval loss nan  900 samples/s\n"));
}

TEST_F(Display, SumsUpAllTrainers) {
  EXPECT_THAT(
      RunSummary(run_, 1, 3, 1.5),
      ::testing::StartsWith("Trained 5 steps (40 samples) in 1.50 s on 1 pserver and 3 trainers.\n"
                            "Last training loss: 2.000000\n"
                            "Evaluation on 7 samples: loss nan, accuracy 0.500000\nWeights: "));
}

}  // namespace
}  // namespace blockmap::launcher
