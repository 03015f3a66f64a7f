#include "launcher/tuner/state.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/config_value.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::tuner {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kFormat = "blockmap-tuner-state";
constexpr int kVersion = 1;
constexpr int64_t kMaxStateBytes = int64_t{1} << 30;

// A command's other files may be its outputs, or terabytes of data.
bool IsScript(const std::filesystem::path& path) {
  std::error_code absent;
  return (path.extension() == ".py" || path.extension() == ".sh") &&
         std::filesystem::is_regular_file(path, absent);
}

Json TrialJson(const Trial& trial) {
  return {{"id", trial.id},
          {"values", trial.values},
          {"outcome", trial.outcome_name()},
          {"metric", trial.metric ? Json(*trial.metric) : Json()},
          {"curve", trial.curve},
          {"peak_bytes", trial.peak_bytes},
          {"peak_is_pservers", trial.peak_is_pservers},
          {"killed_above_bytes", trial.killed_above_bytes},
          {"seconds", trial.seconds},
          {"error", trial.error}};
}

Trial ReadTrial(const ConfigValue& source) {
  for (const char* key : {"id", "values", "outcome", "peak_bytes", "seconds"}) {
    if (!source[key].is_given()) source[key].Fault("is missing");
  }
  Trial trial = {.id = static_cast<int>(source["id"].Whole(1, 1 << 30).value_or(0)),
                 .metric = source["metric"].Number(),
                 .peak_bytes = source["peak_bytes"].Whole(0, kMaxWhole).value_or(0),
                 .peak_is_pservers = source["peak_is_pservers"].Switch().value_or(false),
                 .killed_above_bytes = source["killed_above_bytes"].Whole(0, kMaxWhole).value_or(0),
                 .seconds = source["seconds"].Number(0, kMaxWhole).value_or(0),
                 .error = source["error"].Word().value_or("")};
  for (const auto& [key, value] : source["values"].Members()) {
    trial.values[key] = value.Word().value_or("");
  }
  for (const ConfigValue& point : source["curve"].Items()) {
    trial.curve.push_back(point.Number().value_or(0));
  }
  if (const auto name = source["outcome"].OneOf({kOutcomeNames.begin(), kOutcomeNames.end()})) {
    trial.outcome =
        static_cast<Outcome>(std::ranges::find(kOutcomeNames, *name) - kOutcomeNames.begin());
  }
  const bool has_run = trial.outcome == Outcome::kMeasured || trial.outcome == Outcome::kDropped;
  if (has_run != trial.metric.has_value()) source.Fault("has a metric that belies its outcome");
  return trial;
}

}  // namespace

std::string JobFingerprint(const Config& config) {
  SequenceHash hash;
  for (const auto* words :
       {&config.command, &config.transpile_args, &config.search_stage.launch_args}) {
    hash.Add(words->size());
    for (const std::string& word : *words) {
      hash.Add(word).Add(IsScript(word) ? ReadFile(word).value_or("") : "");
    }
  }
  for (const auto& [key, value] : config.search_stage.params) hash.Add(key).Add(value);
  hash.Add(config.trainers).Add(config.metric).Add(config.metric_log.string());
  return HashText(hash.Add(absl::StrCat(config.measure_seconds.value_or(0))).value());
}

std::string StateJson(const State& state) {
  Json json = {{"format", kFormat},
               {"format_version", kVersion},
               {"model_fingerprint", state.model_fingerprint},
               {"job_fingerprint", state.job_fingerprint},
               {"trials", Json::array()}};
  for (const Trial& trial : state.trials) json["trials"].push_back(TrialJson(trial));
  return json.dump(1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

absl::StatusOr<State> ParseState(absl::string_view text) {
  if (std::ssize(text) > kMaxStateBytes) {
    return BadInput("a state may have at most ", BytesText(kMaxStateBytes));
  }
  ASSIGN_OR_RETURN(const ConfigValue root, ConfigValue::Parse(text));
  if (!root["format"].is_text(kFormat) || !root["trials"].is_list()) {
    return BadInput("this is not the state of a search");
  }
  if (const int64_t version = root["format_version"].Whole(1, kMaxWhole).value_or(0);
      version != kVersion) {
    return BadInput("it has format version ", version, ", and this blockmap reads version ",
                    kVersion);
  }
  State state = {.model_fingerprint = root["model_fingerprint"].Word().value_or(""),
                 .job_fingerprint = root["job_fingerprint"].Word().value_or("")};
  for (const ConfigValue& trial : root["trials"].Items()) {
    state.trials.push_back(ReadTrial(trial));
    RETURN_IF_ERROR(root.Faults());  // Nobody types this file, so one bad trial says enough.
  }
  RETURN_IF_ERROR(root.Faults());
  return state;
}

}  // namespace blockmap::tuner
