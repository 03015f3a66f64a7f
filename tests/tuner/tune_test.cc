// `blockmap tune` with real jobs. Scripts log made-up figures, so that no clock decides a result.
#include <gmock/gmock.h>

#include <csignal>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "tests/support/process.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

class Tune : public ::testing::Test {
 protected:
  // The script finds its first parameter's value in $2, and the trial's folder in $DIR.
  void Configure(const std::string& script, const std::string& members) const {
    std::ofstream(scratch_ / "train.sh") << "DIR=$BLOCKMAP_LOG_DIR\n" << script;
    std::ofstream(config_)
        << R"({"pservers": 1, "launch_args": ["--grace=50ms"], "command": ["sh", )"
        << scratch_ / "train.sh"
        << "], " << members << "}";
  }

  void ConfigureExample(const std::vector<std::pair<std::string, std::string>>& changes) const {
    const std::string example = ReadFile(SourcePath("examples/digits/tune.json")).value();
    std::ofstream(config_) << absl::StrReplaceAll(
        absl::StrReplaceAll(example, changes), {{"examples/", SourcePath("examples/").string()}});
  }

  Outcome Run(const std::vector<std::string>& flags = {}) const {
    std::vector<std::string> words = {"tune", config_};
    words.insert(words.end(), flags.begin(), flags.end());
    return RunBlockmap(words);
  }

  std::string File(const std::string& name) const { return ReadFile(scratch_ / name).value_or(""); }
  std::string History() const { return File("job_history.csv"); }

  ScratchFolder scratch_;
  const fs::path config_ = scratch_ / "job.json";
};

constexpr const char* kByIps = R"("metric_cfg": {"name": "ips"}, )";

TEST_F(Tune, TheExampleLeavesAWinnerThatItsScriptRepeatsToTheBit) {
  ConfigureExample({{R"("steps": 300)", R"("steps": 20)"},
                    {R"("epochs": 30)", R"("epochs": 1)"},
                    {R"("buffer")", R"("task_limit": 3, "buffer")"}});
  const Outcome outcome = Run();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, ContainsRegex("^Best: pservers=. min_block_size="));
  EXPECT_THAT(outcome.out,
              ContainsRegex("3 trials in .* Of 36 settings: .* with the plan of another"));
  EXPECT_THAT(File("job_report.html"), HasSubstr("limit 192 MB"));
  EXPECT_THAT(File("best_cfg/serverlog.0"), HasSubstr("ips: "));
  EXPECT_EQ(RunBlockmap({"verify", scratch_ / "best_cfg/plan"}).status, 0);

  const std::string weights = File("best_cfg/weights.safetensors");
  ASSERT_TRUE(fs::remove(scratch_ / "best_cfg/weights.safetensors"));
  ASSERT_EQ(std::system(absl::StrCat("cd / && ", (scratch_ / "best_cfg/command.sh").string(),
                                     " >/dev/null 2>&1")
                            .c_str()),
            0);
  EXPECT_TRUE(File("best_cfg/weights.safetensors") == weights);

  ConfigureExample({{"digits/main", "adamw_clip/main"}, {"digits/startup", "adamw_clip/startup"}});
  EXPECT_THAT(Run().err, HasSubstr("its trials are of another program"));
}

TEST_F(Tune, ACrashAHangAndABadFigureNeverWin) {
  Configure(R"sh(case $2 in
    good) echo "ips: 5" ;;
    crash) echo "ips: 900"; echo "bad luck"; exit 3 ;;
    hang) for i in 1 2 3 4 5; do echo "ips: 900"; done; exec sleep 600 ;;
    nan) echo "ips: 900"; echo "ips: nan" ;;
    gpu) echo "ips: 900"; echo "Out of memory error on GPU 0"; exit 1 ;;
  esac)sh",
            absl::StrCat(kByIps, R"("search_algo": {"name": "grid"}, "warmup_time": 0.5,
      "run_best": false, "custom_search_dim": {"kind": ["hang", "crash", "nan", "mute", "gpu", "good"]})"));
  const Outcome outcome = Run();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("Best: kind=good: ips 5 in 1 trial"));
  for (const char* row :
       {"1,1,hang,[^\n]*,timed out,", "2,1,crash,[^\n]*status 3: 'bad luck'",
        "3,1,nan,[^\n]*was NaN", "4,1,mute,[^\n]*workerlog.0 has no value of 'ips'",
        "5,1,gpu,[^\n]*,OOM,out of memory"}) {
    EXPECT_THAT(History(), ContainsRegex(row));
  }
  EXPECT_FALSE(fs::exists(scratch_ / "best_cfg/workerlog.0"));
}

TEST_F(Tune, EndlessTrialsAreCutAndSlowOnesDropped) {
  // The slow one would run into the test's deadline, since it falls silent.
  Configure(
      R"sh(for i in 1 2 3 4; do echo "rate=$2" >> "$DIR/own.log"; done
    while [ "$2" = 100 ]; do echo "rate=$2" >> "$DIR/own.log"; sleep 0.01; done
    exec sleep 600)sh",
      R"("metric_cfg": {"name": "rate", "OptimizationDirection": "Maximize", "log": "own.log"},
      "search_algo": {"drop_early": true}, "measure_time": 0.05, "run_best": false,
      "custom_search_dim": {"speed": [100, 10]})");
  const Outcome outcome = Run();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("Best: speed=100: rate 100 in 2 trials"));
  EXPECT_THAT(History(), ContainsRegex("\n2,1,10,[^\n]*,dropped,\n$"));
}

TEST_F(Tune, ATrainersRealMemoryDecidesAndPrunes) {
  // `dd` holds a buffer of that many MB, and never gets rid of the largest.
  Configure(
      R"sh(echo "ips: $2"
    if [ "$2" -gt 200 ]; then mkfifo "$DIR/pipe"; exec dd if=/dev/zero bs="$2"M 1<>"$DIR/pipe"; fi
    exec dd if=/dev/zero of=/dev/null bs="$2"M count=1)sh",
      absl::StrCat(kByIps, R"("search_algo": {"name": "grid"}, "max_mem_usage": 200, "buffer": 100,
      "batch_size": [210, 300, 120, 150, 60], "best_cfg_dir": ")",
                   (scratch_ / "a b").string(), "\""));
  const Outcome outcome = Run();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("Best: batch_size=60"));
  EXPECT_THAT(outcome.out, HasSubstr("1 measured, 2 too big, 2 hungrier than one too big"));
  EXPECT_THAT(History(), HasSubstr("OOM,out of memory,a trainer used more than max_mem_usage"));
  EXPECT_THAT(File("a b/workerlog.0"), HasSubstr("ips: 60"));
}

TEST_F(Tune, FailsIfNoPserverFits) {
  std::ofstream(scratch_ / "serve.sh") << R"sh(cd "$BLOCKMAP_LOG_DIR"
    dd if=/dev/zero of=/dev/null bs=60M count=1; touch filled)sh";
  Configure(R"sh(until [ -e "$DIR/filled" ]; do sleep 0.01; done; echo ips: 1)sh",
            absl::StrCat(kByIps, R"("max_mem_usage": 1000, "buffer": 950, "search_stage": )",
                         R"({"launch_args": ["--pserver-command", "exec sh )",
                         (scratch_ / "serve.sh").string(), "\"]}"));
  const Outcome measured = Run();
  EXPECT_EQ(measured.status, 1);
  EXPECT_THAT(measured.err, ContainsRegex("no setting fits below 50 MB.* a pserver reached"));
  EXPECT_FALSE(fs::exists(scratch_ / "best_cfg"));

  ConfigureExample({{"digits/main", "click_model/main"},
                    {"digits/startup", "click_model/startup"},
                    {R"("buffer": 64)", R"("buffer": 250)"}});
  const Outcome estimated = Run({"--start-over"});
  EXPECT_EQ(estimated.status, 1);
  EXPECT_THAT(estimated.err, ContainsRegex("below 6 MB.* pservers=3 .* a pserver is estimated at"));
  EXPECT_THAT(estimated.out, HasSubstr("0 trials"));
}

TEST_F(Tune, CtrlCLeavesNothingRunningAndTheSearchResumes) {
  const std::string script = R"sh(cd "$(dirname "$0")"; printf "$2" >> ran
    if [ "$2" = 2 ] && [ ! -e pid ]; then echo $$ > new; mv new pid; exec sleep 600; fi
    echo "ips: $2")sh";
  const std::string members = absl::StrCat(
      kByIps,
      R"("search_algo": {"name": "grid"}, "run_best": false, "custom_search_dim": {"n": [1, 2, 3]})");
  Configure(script, members);
  Process first({"tune", config_});
  ASSERT_TRUE(Eventually([&] { return !File("pid").empty(); })) << first.ErrSoFar();
  EXPECT_THAT(Run().err, HasSubstr("another search is running"));
  first.Signal(SIGINT);
  EXPECT_EQ(first.Wait().status, 128 + SIGINT);
  EXPECT_NE(kill(std::stoi(File("pid")), 0), 0);
  EXPECT_THAT(History(), ContainsRegex("error_info\n1,1,1,[^\n]*\n$"));

  EXPECT_THAT(Run().out, HasSubstr("Best: n=3"));
  EXPECT_EQ(File("ran"), "1223");
  Configure(script + " # edited", members);
  const Outcome refused = Run();
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.err, HasSubstr("give --start-over"));
  EXPECT_EQ(Run({"--start-over"}).status, 0);
  EXPECT_EQ(File("ran"), "1223123");
}

TEST_F(Tune, FailuresAreTriedAgainOnRequestOrIfNothingRan) {
  Configure(R"sh(test -e "$(dirname "$0")/data$2" && echo "ips: $2")sh",
            absl::StrCat(kByIps, R"("search_algo": {"name": "grid"}, "run_best": false,
                                    "custom_search_dim": {"n": [1, 2]})"));
  EXPECT_THAT(Run().err, HasSubstr("no setting ran well"));
  std::ofstream(scratch_ / "data1").close();
  EXPECT_THAT(Run().out, HasSubstr("Best: n=1"));
  std::ofstream(scratch_ / "data2").close();
  EXPECT_THAT(Run().out, HasSubstr("Best: n=1"));
  EXPECT_THAT(Run({"--retry-failed"}).out, HasSubstr("Best: n=2"));
}

TEST_F(Tune, ValuesArriveByteForByteAndTheWinnersStatusIsTheTuners) {
  Configure(
      R"sh(printf '[%s]' "$@" > "$DIR/arguments"; echo ips: 1; [ "$2" = search ] || exit 7)sh",
      absl::StrCat(kByIps, R"json("task_limit": 1, "params": {"stage": "search"},
      "run_best_stage": {"params": {"stage": "best"}},
      "custom_search_dim": {"--a": "x\\", "b": "0,1\\,\\\\,:$(id) 'é\n", "-c": "", "d": "\\"})json"));
  EXPECT_EQ(Run().status, 7);
  const std::string values = "[--a][x\\][--b][0,1\\,\\\\,:$(id) 'é\n][-c][][--d][\\]";
  EXPECT_EQ(File("job_search/trials/1/arguments"), "[--stage][search]" + values);
  EXPECT_EQ(File("best_cfg/arguments"), "[--stage][best]" + values);
}

TEST_F(Tune, FaultsOfTheLastStageShowBeforeTheFirstTrial) {
  for (const auto& [members, message] :
       {std::pair(R"("run_best_stage": {"launch_args": ["--kep=2"]})", "--kep"),
        {R"("best_cfg_dir": "/dev/null/best")", "best_cfg_dir: cannot write"},
        {R"("program": "/absent.pb", "startup": "/absent.pb")", "transpile: cannot read"}}) {
    Configure("", members);
    const Outcome outcome = Run();
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
    EXPECT_FALSE(fs::exists(scratch_ / "job_search/trials"));
  }
}

TEST_F(Tune, ADryRunListsTheSettingsAndWritesNothing) {
  ConfigureExample({});
  const Outcome outcome = Run({"--dry-run"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("pservers=1 min_block_size=16384 batch_size=32 transport=tcp: "
                                     "with the plan of another\n"));
  EXPECT_THAT(outcome.out, HasSubstr(" --params=steps:300,batch_size:32 -- "));
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch_.path()), {}), 1);
}

}  // namespace
}  // namespace blockmap::test
