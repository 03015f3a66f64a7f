// What the tuner reads and writes: its configuration, logs, state, history and report.
#include "base/files.h"

#include <gmock/gmock.h>

#include <cmath>
#include <fstream>

#include "launcher/tuner/command_lines.h"
#include "launcher/tuner/config.h"
#include "launcher/tuner/history.h"
#include "launcher/tuner/metric.h"
#include "launcher/tuner/report.h"
#include "launcher/tuner/state.h"
#include "launcher/tuner/trial_logs.h"
#include "tests/support/locations.h"
#include "tests/support/refusal.h"

namespace blockmap::tuner {
namespace {

using test::Refusal;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

absl::StatusOr<Config> ConfigWith(const std::string& members) {
  return ParseConfig(R"({"command": ["train"], )" + members + "}");
}

TEST(TunerConfig, ADimensionIsAutoAValueAListOrARange) {
  const absl::StatusOr<Config> config = ConfigWith(R"(
      "program": "m.pb", "startup": "s.pb", // A comment.
      "pservers": {"min": 2, "max": 4}, "min_block_size": 64, "threads": [4, 1],
      "batch_size": {"min": 16, "max": 100}, "transport": "Auto",
      "custom_search_dim": {"lr": {"value": [0.1, "1e-3"]}, "amp": true, "k": {"min": -1, "max": 1}})");
  ASSERT_TRUE(config.ok()) << config.status();
  std::string listed;
  for (const Dimension& dimension : config->space.dimensions()) {
    listed += dimension.key + ":";
    for (const std::string& value : dimension.values) listed += " " + value;
    listed += "\n";
  }
  EXPECT_EQ(listed,
            "pservers: 2 3 4\nmin_block_size: 64\nthreads: 4 1\nbatch_size: 16 32 64 100\n"
            "transport: auto tcp\nlr: 0.1 1e-3\namp: true\nk: -1 0 1\n");
}

TEST(TunerConfig, PaddlesKeysMeanTheSame) {
  const absl::StatusOr<Config> config = ConfigWith(R"(
      "metric_cfg": {"name": "loss", "OptimizationDirection": "Minimize"},
      "search_algo": {"name": "grid"}, "max_mem_usage": 1000, "buffer": 100, "task_limit": 7,
      "max_search_time": 60, "max_time_per_task": 9, "warmup_time": 20, "run_best": false)");
  ASSERT_TRUE(config.ok()) << config.status();
  EXPECT_EQ(config->metric_log, "workerlog.0");
  EXPECT_EQ(config->rules.direction, Direction::kMinimize);
  EXPECT_TRUE(config->rules.is_grid);
  EXPECT_FALSE(config->rules.drops_early);
  EXPECT_EQ(config->rules.limit_bytes, 900 << 20);
  EXPECT_EQ(config->rules.max_trials, 7);
  EXPECT_EQ(config->rules.max_seconds, 60);
  EXPECT_EQ(config->trial_seconds, 9);
  EXPECT_EQ(config->first_trial_seconds, 20);
  EXPECT_FALSE(config->runs_best);
}

TEST(TunerConfig, SuggestsNoKeyThatIsFar) {
  for (const std::string key : {"dp_degree", "sharding_stage", "use_recompute"}) {
    EXPECT_THAT(Refusal(ConfigWith('"' + key + R"(": 1)")), testing::EndsWith("key '" + key + "'"));
  }
}

TEST(TunerConfig, TakesSizesAndTimesAsFlagsSpellThem) {
  const absl::StatusOr<Config> config = ConfigWith(
      R"("max_mem_usage": "1GiB", "buffer": "512KiB", "max_search_time": "2h", "measure_time": "1.5s")");
  ASSERT_TRUE(config.ok()) << config.status();
  EXPECT_EQ(config->rules.limit_bytes, (1 << 30) - (512 << 10));
  EXPECT_EQ(config->rules.max_seconds, 7200);
  EXPECT_EQ(config->measure_seconds, 1.5);
  EXPECT_THAT(Refusal(ConfigWith(R"("warmup_time": "soon")")), HasSubstr("such as \"10m\""));
  EXPECT_THAT(Refusal(ConfigWith(R"("max_mem_usage": "256")")), HasSubstr("a number of MB"));
}

TEST(TunerCommand, ADimensionFillsItsPlaceholderAndIsThenNoFlag) {
  const Config config = ParseConfig(R"({
      "command": ["train", "-o", "size={batch_size},{other}"], "pservers": 2, "batch_size": 32,
      "params": {"out": "{log_dir}/{pservers}"}, "custom_search_dim": {"lr": "{pservers}"}})")
                            .value();
  EXPECT_THAT(LaunchWords(config, config.best_stage, 0, "", "logs"),
              ElementsAre("launch", "--pservers", "2", "--trainers", "1", "--log-dir", "logs",
                          "--params=out:logs/2,lr:2", "--", "train", "-o", "size=32,{other}"));
}

TEST(TunerConfig, NamesEachFault) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("bufer": 1)", "unknown key 'bufer'; the nearest known one is 'buffer'"},
      {R"("block_size": 1)", "the nearest known one is 'min_block_size'"},
      {R"("metric_cfg": {"nmae": "x"})",
       "metric_cfg has the unknown key 'nmae'; the nearest known one is 'name'"},
      {R"("buffer": 1)", "buffer is taken from max_mem_usage, which is missing"},
      {R"("buffer": -1, "max_mem_usage": 0)",
       "2 faults:\n  max_mem_usage is 0; give a number from 1"},
      {R"("buffer": 8, "max_mem_usage": 8)", "buffer leaves nothing"},
      {R"("max_mem_usage": "lots")", "max_mem_usage is the text 'lots'"},
      {R"("metric_cfg": {"name": "loss"})", "OptimizationDirection is missing"},
      {R"("metric_cfg": {"OptimizationDirection": "Maximise"})",
       R"(give "Maximize" or "Minimize")"},
      {R"("metric_cfg": {"log": "a/../../x"})", "give a name in the trial's own folder"},
      {R"("pservers": [1, 1.5])", "pservers[1] is 1.5; give a whole number"},
      {R"("pservers": [])", "give at least one value"},
      {R"("pservers": {"min": 3, "max": 2})", "pservers.max is 2"},
      {R"("pservers": {"min": 1, "max": 9999})", "more than 64 values"},
      {R"("threads": [2, 2])", "lists '2' twice"},
      {R"("threads": 1, "threads": 2)", "'threads' stands twice"},
      {R"("min_block_size": 8)", "needs program and startup"},
      {R"("custom_search_dim": {"threads": [1]})", "has the name of a built-in dimension"},
      {R"("custom_search_dim": {"a:b": [1]})", "a parameter's name starts with"},
      {R"("params": {"3d": 1})", "a parameter's name starts with"},
      {R"("workers": 2)", "the nearest known one is 'trainers'"},
      {R"("custom_search_dim": {"lr": "auto"})", "which the tuner cannot guess"},
      {R"("batch_size": 8, "params": {"batch_size": 4})", "is also a dimension"},
      {R"("launch_args": ["--log_dir=x"])", "'--log-dir', which is for the tuner to decide"},
      {R"("pservers": {"min": 1, "max": 64}, "threads": {"min": 1, "max": 64}, "batch_size": "auto")",
       "describes 20480 settings, and the limit is 10000"},
      {R"("params": )" + std::string(9999, '['), "nested at most 8 deep"},
      {R"("task_limit": 1,)", "not JSON: parse error at line 1"},
      {"\"params\": \"\xe9\"", "not UTF-8"}};
  for (const auto& [members, message] : cases) {
    EXPECT_THAT(Refusal(ConfigWith(members)), HasSubstr(message));
  }
  EXPECT_THAT(Refusal(ParseConfig(R"({"command": "python train.py"})")),
              HasSubstr("a list of words"));
  EXPECT_THAT(Refusal(ParseConfig("\n")), HasSubstr("the file is empty"));
  EXPECT_THAT(Refusal(ParseConfig("{}")), HasSubstr("command is missing"));
}

TEST(TunerMetric, ReadsTheNamedFigureAndNoOther) {
  const std::vector<std::pair<const char*, std::optional<double>>> cases = {
      {"ips: 1.5e+04", 15000},
      {"step 7 ips: 100", 100},
      {"step 7 ips 100", 100},
      {"avg_ips: 1, ips_max: 2, eval/ips: 3, ips: 4", 4},
      {"ips=100", 100},
      {R"({"ips": 100, "loss": 2})", 100},
      {"ips: -0.5", -0.5},
      {"batch_cost: 0.01234s, ips: 5186.39, eta: 0:00:21", 5186.39},
      {"ips: 1,234,567.5 samples/s", 1234567.5},
      {"ips: 12.5k", 12500},
      {"ips: \x1b[32m42\x1b[0m", 42},
      {"ips: tensor([0.25])", 0.25},
      {"epoch 3: 250.5 ips", 250.5},
      {"avg_ips: 1", std::nullopt},
      {"step 7 ips: unknown", std::nullopt},
      {"ips: info 3", std::nullopt},
      {"run --ips 5", std::nullopt}};
  for (const auto& [line, value] : cases) EXPECT_EQ(MetricValue(line, "ips"), value) << line;
  for (const char* line : {"ips: nan", "ips: -inf", "ips: 12,5"}) {
    EXPECT_FALSE(std::isfinite(MetricValue(line, "ips").value_or(0))) << line;
  }
}

TEST(TunerMetric, IsTheMedianOfTheLaterHalfUnlessThatIsNotFinite) {
  EXPECT_EQ(Summary(std::vector<double>{NAN, 2, 3, 50, 1, 52}), 50);
  EXPECT_EQ(Summary(std::vector<double>{50, 50, 50, 50, 50, NAN}), std::nullopt);
  EXPECT_EQ(Summary({}), std::nullopt);
}

TEST(TunerLogs, ALineCountsOnlyOnceItIsWhole) {
  const test::ScratchFolder scratch;
  LogReader reader(scratch / "log");
  std::vector<std::string> lines;
  const auto keep = [&](absl::string_view line) { lines.emplace_back(line); };
  reader.ReadNews(keep);
  std::ofstream(scratch / "log") << "block map: {'ips': 1}\nips: 2\rips: 3";
  reader.ReadNews(keep);
  EXPECT_THAT(lines, ElementsAre("ips: 2"));
  std::ofstream(scratch / "log", std::ios::app) << "00";
  reader.ReadRest(keep);
  EXPECT_THAT(lines, ElementsAre("ips: 2", "ips: 300"));
}

TEST(TunerLogs, ThePeakIsTheLargestOfAnyProcessResidentOrOnAGpu) {
  const test::ScratchFolder scratch;
  std::ofstream(scratch / "job.json")
      << R"({"format": "blockmap-job", "format_version": 1, "pservers": ["127.0.0.1:1"], "trainers": 1,
             "exit_status": 0, "cause": "", "restarts": 0, "out_of_memory": false,
             "peak_memory_bytes": {"pserver 0": 900, "trainer 0": 800}})";
  EXPECT_EQ(ReadTrialEnd(scratch.path())->peak_bytes, 900);
  EXPECT_TRUE(ReadTrialEnd(scratch.path())->peak_is_pservers);
  std::ofstream(scratch / "workerlog.3") << "max_mem_reserved: 512 MB, max_mem_allocated: 480 MB\n";
  EXPECT_EQ(ReadTrialEnd(scratch.path())->peak_bytes, 512 << 20);
  EXPECT_FALSE(ReadTrialEnd(scratch.path())->peak_is_pservers);
}

std::string SampleState() {
  return ReadFile(test::SourcePath("tests/fixtures/formats/tuner_state_v1.json")).value();
}

TEST(TunerState, ReadsVersion1AndWhatItWrites) {
  const State state = ParseState(SampleState()).value();
  EXPECT_EQ(state.model_fingerprint, "0123456789abcdef");
  ASSERT_EQ(state.trials.size(), 5);
  EXPECT_EQ(state.trials[0], (Trial{.id = 1,
                                    .values = {{"batch_size", "32"}, {"pservers", "1"}},
                                    .outcome = Outcome::kMeasured,
                                    .metric = 5186.39,
                                    .curve = {4000.5, 5190},
                                    .peak_bytes = 20 << 20,
                                    .peak_is_pservers = true,
                                    .seconds = 1.25}));
  for (int i = 0; i < 5; ++i) EXPECT_EQ(state.trials[i].outcome, static_cast<Outcome>(i));
  EXPECT_EQ(state.trials[2].killed_above_bytes, 64 << 20);
  EXPECT_EQ(ParseState(StateJson(state)).value(), state);
}

TEST(TunerState, RefusesDamageAndOtherVersions) {
  const auto with = [](const std::string& old, const std::string& replacement) {
    std::string text = SampleState();
    return Refusal(ParseState(text.replace(text.find(old), old.size(), replacement)));
  };
  EXPECT_THAT(with("version\": 1", "version\": 2"), HasSubstr("format version 2"));
  EXPECT_THAT(with("5186.39", "null"), HasSubstr("trials[0] has a metric that belies its outcome"));
  EXPECT_THAT(with("\"dropped\"", "\"lost\""), HasSubstr("trials[1].outcome is the text 'lost'"));
  EXPECT_THAT(Refusal(ParseState(SampleState().substr(0, 300))), HasSubstr("not JSON"));
}

class TunerResults : public ::testing::Test {
 protected:
  Trial TrialOf(Setting setting, std::optional<double> metric, int megabytes) const {
    return {.id = setting + 1,
            .values = problem_.space.ValuesOf(setting),
            .outcome = metric ? Outcome::kMeasured : Outcome::kOutOfMemory,
            .metric = metric,
            .peak_bytes = megabytes * kMegabyte,
            .seconds = 2,
            .error = metric ? "" : "@cmd, <b>"};
  }

  const Problem problem_ = {
      Space({{.key = "--x", .values = {"=1+\"a\"", "-0.5", "<img>", "@TABLE@"}}}),
      {.limit_bytes = 100 * kMegabyte},
      {{0}, {1}, {2}, {3}}};
  const std::vector<Trial> trials_ = {TrialOf(0, 5, 10), TrialOf(1, 7, 20), TrialOf(2, 9, 100),
                                      TrialOf(3, std::nullopt, 150)};
  const SearchResults results_ = {problem_, "<ips>", trials_};
};

TEST_F(TunerResults, TheHistoryHasTheBestFirstAndNoFormula) {
  EXPECT_EQ(HistoryCsv(results_), R"(job_id,'--x,exec_time,<ips>,max_mem_usage,outcome,error_info
2,-0.5,2.00,7,20,measured,
1,"'=1+""a""",2.00,5,10,measured,
3,<img>,2.00,9,100,too big,
4,'@TABLE@,2.00,,OOM,out of memory,"'@cmd, <b>"
)");
}

TEST_F(TunerResults, AGapWithinTheNoiseIsATieAndAFarLimitLeavesTheAxis) {
  const SearchResults close(problem_, "ips", std::vector{TrialOf(0, 100, 10), TrialOf(1, 101, 20)});
  EXPECT_THAT(SummaryLines(close), testing::Contains(HasSubstr("It is a tie: 1 setting")));
  EXPECT_THAT(SummaryLines(results_), Not(testing::Contains(HasSubstr("It is a tie"))));
  EXPECT_DOUBLE_EQ(close.leaderboard.settings[0].margin, 2 * close.leaderboard.noise * 100);
  EXPECT_THAT(ReportHtml(close, ""), testing::AllOf(HasSubstr("<path class='error'"),
                                                    HasSubstr("limit 100 MB, far to the right")));
}

TEST_F(TunerResults, TheReportDrawsTheLimitWhereItsPeakLiesAndEscapesText) {
  const std::string html = ReportHtml(results_, "train <b>");
  EXPECT_THAT(html, HasSubstr("<pre>train &lt;b&gt;</pre>"));
  EXPECT_THAT(html, HasSubstr("aria-label='The metric against --x'"));
  const auto number_after = [&](const std::string& text) {
    return std::stod(html.substr(html.find(text) + text.size()));
  };
  const double limit = number_after("<path class='limit' d='M");
  EXPECT_LT(number_after("#s1'><circle class='best' cx='"), limit);
  EXPECT_EQ(number_after("#s2'><circle class='big' cx='"), limit);
  EXPECT_GT(number_after("#s3'><circle class='big' cx='"), limit);
  EXPECT_THAT(html, HasSubstr("<td>&lt;img&gt;</td>"));
  EXPECT_THAT(html, HasSubstr("<td>@TABLE@</td>"));
  for (const char* text : {"<img", "<ips", "<b>", "nan"}) EXPECT_THAT(html, Not(HasSubstr(text)));
}

}  // namespace
}  // namespace blockmap::tuner
