#include "launcher/tuner/config.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/config_value.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/duration.h"
#include "launcher/tuner/dimensions.h"
#include "launcher/tuner/metric.h"

namespace blockmap::tuner {
namespace {

constexpr double kMinSeconds = 0.001;
constexpr double kMaxSeconds = 1e8;
constexpr double kMaxMegabytes = 1e9;

// A text without a unit is refused, since it would mean bytes in a flag and MB as a number.
std::optional<double> ReadMegabytes(const ConfigValue& source, double least) {
  if (!source.is_given() || source.is_number()) return source.Number(least, kMaxMegabytes);
  const std::optional<std::string> text = source.Word();
  if (!text) return std::nullopt;
  const absl::StatusOr<int64_t> bytes = ParseBytes(*text);
  const double megabytes = static_cast<double>(bytes.value_or(-1)) / kMegabyte;
  if (megabytes < least || megabytes > kMaxMegabytes || absl::ascii_isdigit(text->back())) {
    return source.Expected(R"(a number of MB, or a size such as "4GiB")");
  }
  return megabytes;
}

std::optional<double> ReadSeconds(const ConfigValue& source) {
  if (!source.is_given() || source.is_number()) return source.Number(kMinSeconds, kMaxSeconds);
  const std::optional<std::string> text = source.Word();
  if (!text) return std::nullopt;
  const std::chrono::duration<double> time =
      launcher::ParseDuration(*text).value_or(std::chrono::milliseconds(0));
  if (time.count() < kMinSeconds || time.count() > kMaxSeconds) {
    return source.Expected(R"(a number of seconds, or a time such as "10m")");
  }
  return time.count();
}

// Words for one of blockmap's commands, which must leave alone the flags that the tuner sets.
std::vector<std::string> ReadArguments(const ConfigValue& source,
                                       const std::vector<std::string>& refused) {
  std::vector<std::string> words = source.Words();
  for (const std::string& word : words) {
    const std::string flag = absl::StrReplaceAll(word.substr(0, word.find('=')), {{"_", "-"}});
    if (std::ranges::find(refused, flag) != refused.end()) {
      source.Fault(absl::StrCat("holds ", Quote(flag), ", which is for the tuner to decide"));
    }
  }
  return words;
}

// Adds to `stage`, and replaces its parameters of the same name.
Stage ReadStage(const ConfigValue& source, const Space& space, Stage stage) {
  const Values searched = space.ValuesOf(0);
  std::vector<std::string> refused = {"--pservers", "--trainers",   "--plan",    "--params",
                                      "--log-dir",  "--",           "--dry-run", "--max-memory",
                                      "--sbatch",   "--kubernetes", "--only"};
  for (const char* key : {kThreads, kTransport}) {
    if (searched.contains(key)) refused.push_back(absl::StrCat("--", key));
  }
  for (const std::string& word : ReadArguments(source["launch_args"], refused)) {
    stage.launch_args.push_back(word);
  }
  const ConfigValue params = source["params"];
  const std::vector<std::pair<std::string, ConfigValue>> members = params.Members();
  absl::flat_hash_set<absl::string_view> replaced;
  for (const auto& member : members) replaced.insert(member.first);
  std::erase_if(stage.params, [&](const auto& param) { return replaced.contains(param.first); });
  for (const auto& member : members) {
    const std::string& key = member.first;
    CheckParameterKey(params, key);
    if (searched.contains(key) && IsParameter(key)) {
      member.second.Fault("is also a dimension; remove one of them");
    }
    if (const auto word = member.second.Word()) stage.params.emplace_back(key, *word);
  }
  return stage;
}

void ReadJob(const ConfigValue& root, Config& config) {
  config.program = root["program"].Text().value_or("");
  config.startup = root["startup"].Text().value_or("");
  if (root["program"].is_given() != root["startup"].is_given()) {
    root.Fault("must name both program and startup, or neither");
  }
  for (const char* key : {kMinBlockSize, "transpile_args"}) {
    if (root[key].is_given() && !root["program"].is_given()) {
      root[key].Fault("shapes the plan, so it needs program and startup");
    }
  }
  config.transpile_args = ReadArguments(
      root["transpile_args"],
      {"--startup", "--pservers", "--trainers", "--min-block-size", "--pserver-memory", "--out"});
  config.command = root["command"].Words();
  const bool is_blank = config.command.empty() || config.command[0].empty();
  if (!root["command"].is_given() || (root["command"].is_list() && is_blank)) {
    root["command"].Fault(R"(is missing; give a trainer's words, such as ["python", "train.py"])");
  }
  config.trainers = static_cast<int>(root["trainers"].Whole(1, 65'536).value_or(1));

  const Stage common = ReadStage(root, config.space, {});
  for (const auto& [key, stage] : {std::pair("search_stage", &config.search_stage),
                                   std::pair("run_best_stage", &config.best_stage)}) {
    root[key].AllowOnly({"params", "launch_args"});
    *stage = ReadStage(root[key], config.space, common);
  }
  config.runs_best = root["run_best"].Switch().value_or(true);
  config.best_folder = root["best_cfg_dir"].Text().value_or("");
}

void ReadMetric(const ConfigValue& source, Config& config) {
  source.AllowOnly({"name", "OptimizationDirection", "log"});
  if (const std::optional<std::string> name = source["name"].Text()) {
    config.metric = *name;
    config.metric_log = "workerlog.0";
  }
  const ConfigValue direction = source["OptimizationDirection"];
  if (direction.OneOf({"Maximize", "Minimize"}) == "Minimize") {
    config.rules.direction = Direction::kMinimize;
  }
  if (!direction.is_given() && config.metric != "ips") {
    direction.Fault(R"(is missing; give "Maximize" or "Minimize")");
  }
  if (const std::optional<std::string> log = source["log"].Text()) {
    config.metric_log = std::filesystem::path(*log).lexically_normal();
    if (config.metric_log.is_absolute() || *config.metric_log.begin() == "..") {
      source["log"].Expected(
          "a name in the trial's own folder, which is {log_dir} in the command and in params");
    }
  }
}

void ReadMemory(const ConfigValue& root, Config& config) {
  const std::optional<double> capacity = ReadMegabytes(root["max_mem_usage"], 1);
  const double buffer = ReadMegabytes(root["buffer"], 0).value_or(0);
  if (root["buffer"].is_given() && !root["max_mem_usage"].is_given()) {
    root["buffer"].Fault("is taken from max_mem_usage, which is missing; give it in MB");
  }
  if (!capacity) return;
  if (buffer >= *capacity) root["buffer"].Fault("leaves nothing of max_mem_usage; both are in MB");
  config.capacity_bytes = std::llround(*capacity * kMegabyte);
  config.rules.limit_bytes = std::llround((*capacity - buffer) * kMegabyte);
}

void ReadSearch(const ConfigValue& root, Config& config) {
  const ConfigValue algorithm = root["search_algo"];
  algorithm.AllowOnly({"name", "drop_early"});
  Rules& rules = config.rules;
  rules.is_grid = algorithm["name"].OneOf({"racing", "grid"}) == "grid";
  // A speed shows at once. A loss that falls slowly may still end lowest.
  const bool is_speed = config.metric == "ips" || config.metric == "batch_cost";
  rules.drops_early = algorithm["drop_early"].Switch().value_or(is_speed);
  rules.max_trials = static_cast<int>(root["task_limit"].Whole(1, 10'000).value_or(100));

  const auto seconds = [&](const char* key) { return ReadSeconds(root[key]); };
  rules.max_seconds = seconds("max_search_time");
  config.trial_seconds = seconds("max_time_per_task").value_or(config.trial_seconds);
  config.first_trial_seconds = seconds("warmup_time");
  config.measure_seconds = seconds("measure_time");
  if (config.measure_seconds >=
      std::min(config.trial_seconds, config.first_trial_seconds.value_or(kMaxSeconds))) {
    root["measure_time"].Fault("must be less than max_time_per_task and warmup_time");
  }
}

}  // namespace

absl::StatusOr<Config> ParseConfig(absl::string_view text) {
  if (text.size() > kMaxConfigBytes) {
    return BadInput("a configuration may have at most ", BytesText(kMaxConfigBytes));
  }
  ASSIGN_OR_RETURN(const ConfigValue root, ConfigValue::Parse(text));
  root.AllowOnly({"program",           "startup",       "transpile_args",
                  "command",           "trainers",      "params",
                  "launch_args",       "search_stage",  "run_best_stage",
                  kPservers,           kMinBlockSize,   kThreads,
                  kTransport,          kBatchSize,      "custom_search_dim",
                  "metric_cfg",        "max_mem_usage", "buffer",
                  "search_algo",       "task_limit",    "max_search_time",
                  "max_time_per_task", "warmup_time",   "measure_time",
                  "run_best",          "best_cfg_dir"});
  Config config;
  config.space = ReadSpace(root);
  ReadJob(root, config);
  ReadMetric(root["metric_cfg"], config);
  ReadMemory(root, config);
  ReadSearch(root, config);
  RETURN_IF_ERROR(root.Faults());
  return config;
}

std::string GoalText(const Config& config) {
  const Rules& rules = config.rules;
  return absl::StrCat(
      Counted(config.space.size(), "setting"), ", for the ",
      rules.direction == Direction::kMaximize ? "highest " : "lowest ", QuoteIfOdd(config.metric),
      " in ", QuoteIfOdd(config.metric_log.string()),
      rules.limit_bytes ? absl::StrCat(" below ", MegabytesText(*rules.limit_bytes), " MB") : "");
}

}  // namespace blockmap::tuner
