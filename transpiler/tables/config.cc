#include "transpiler/tables/config.h"

#include <cmath>

#include "base/config_value.h"
#include "base/files.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap {
namespace {

constexpr int64_t kFormatVersion = 1;
constexpr int64_t kMaxConfigBytes = int64_t{4} << 20;
constexpr int64_t kMaxSteps = 1'000'000'000;
constexpr double kMaxSetting = 1e9;

using Settings = std::map<std::string, double>;

const std::map<std::string, Settings>& OptimizerDefaults() {
  static const std::map<std::string, Settings> kDefaults = {
      {"sgd", {}},
      {"adagrad", {{"epsilon", 1e-6}, {"initial_accumulator", 0}}},
      {"rowwise_adagrad", {{"epsilon", 1e-6}, {"initial_accumulator", 0}}},
      {"adam", {{"epsilon", 1e-8}, {"beta1", 0.9}, {"beta2", 0.999}}},
      {"ftrl", {{"l1", 0}, {"l2", 0}, {"initial_accumulator", 0.1}}}};
  return kDefaults;
}

std::optional<TableConfig::Optimizer> ReadOptimizer(const ConfigValue& table) {
  std::vector<absl::string_view> names;
  for (const auto& each : OptimizerDefaults()) names.emplace_back(each.first);
  const std::optional<std::string> name = table["optimizer"].OneOf(names);
  if (!name && table["optimizer"].is_given()) return std::nullopt;
  Settings settings = name ? OptimizerDefaults().at(*name) : Settings();
  for (const std::string key : {"epsilon", "initial_accumulator", "beta1", "beta2", "l1", "l2"}) {
    const std::optional<double> value = table[key].Number(0, kMaxSetting);
    if (!value) continue;
    if (!settings.contains(key)) {
      table[key].Fault(name ? "is no setting of " + *name : "needs an \"optimizer\" beside it");
    } else if (key.starts_with("beta") && static_cast<float>(*value) >= 1) {
      table[key].Expected("a number below 1");
    } else if (static_cast<float>(*value) == 0 &&
               (key == "epsilon" || (name == "ftrl" && key == "initial_accumulator"))) {
      table[key].Expected("a number above 0, since the update divides by it");
    }
    settings[key] = *value;
  }
  if (!name) return std::nullopt;
  return TableConfig::Optimizer{*name, settings};
}

// Nothing unless there are `count` of them, and float32 holds each.
std::optional<std::vector<double>> NumbersOf(std::span<const ConfigValue> items, size_t count) {
  std::vector<double> numbers;
  for (const ConfigValue& item : items) {
    if (!item.is_number() || !std::isfinite(static_cast<float>(*item.Number()))) break;
    numbers.push_back(*item.Number());
  }
  if (items.size() != count || numbers.size() != count) return std::nullopt;
  return numbers;
}

std::optional<TableConfig::Initializer> ReadInitializer(const ConfigValue& source) {
  struct Kind {
    const char* name;
    const char* op;
    std::vector<const char*> attributes;
  };
  const std::vector<Kind> kinds = {
      {"normal", "gaussian_random", {"mean", "std"}},
      {"truncated_normal", "truncated_gaussian_random", {"mean", "std"}},
      {"uniform", "uniform_random", {"min", "max"}},
      {"constant", "fill_constant", {"value"}}};
  const std::vector<ConfigValue> items = source.Items();
  for (const Kind& kind : kinds) {
    if (items.empty() || !items[0].is_text(kind.name)) continue;
    const auto numbers = NumbersOf(std::span(items).subspan(1), kind.attributes.size());
    if (!numbers) break;
    TableConfig::Initializer initializer = {kind.op};
    for (size_t i = 0; i < numbers->size(); ++i) {
      initializer.attributes[kind.attributes[i]] = (*numbers)[i];
    }
    return initializer;
  }
  return source.Expected(R"(["normal", mean, std], ["truncated_normal", mean, std], )"
                         R"(["uniform", min, max] or ["constant", value])");
}

std::optional<std::pair<double, double>> ReadBounds(const ConfigValue& source) {
  const auto numbers = NumbersOf(source.Items(), 2);
  if (!numbers || numbers->front() >= numbers->back()) {
    return source.Expected("[low, high], with low below high");
  }
  return std::pair(numbers->front(), numbers->back());
}

void ReadLimits(const ConfigValue& table, TableConfig& config) {
  config.admit_after = table["admit_after"].Whole(1, kMaxSteps);
  config.admit_probability = table["admit_probability"].Number(1e-6, 1);
  config.evict_after = table["evict_after"].Whole(1, kMaxSteps).value_or(0);
  const ConfigValue memory = table["max_memory"];
  if (const std::optional<std::string> size = memory.Word()) {
    config.max_bytes = ParseBytes(*size).value_or(0);
    if (config.max_bytes <= 0) memory.Expected(R"(a size, such as "8GiB")");
  }
  config.evicts_when_full = table["when_full"].OneOf({"fail", "evict"}) == "evict";
  if (table["when_full"].is_given() && !memory.is_given()) {
    table["when_full"].Fault("needs a \"max_memory\" beside it");
  }
  for (const char* key : {"max_memory", "evict_after", "admit_probability", "admit_after"}) {
    if (table[key].is_given()) config.first_hashed_setting = key;
  }
  if (table["optimizer"].is_text("rowwise_adagrad"))
    config.first_hashed_setting = "rowwise_adagrad";
}

TableConfig ReadTable(const ConfigValue& table) {
  table.AllowOnly({"hashed", "optimizer", "learning_rate", "epsilon", "initial_accumulator",
                   "beta1", "beta2", "l1", "l2", "initializer", "bounds", "admit_after",
                   "admit_probability", "evict_after", "max_memory", "when_full"});
  TableConfig config = {.hashed = table["hashed"].Switch().value_or(false),
                        .optimizer = ReadOptimizer(table),
                        .learning_rate = table["learning_rate"].Number(0, kMaxSetting),
                        .initializer = ReadInitializer(table["initializer"]),
                        .bounds = ReadBounds(table["bounds"])};
  if (config.learning_rate == 0 && table["optimizer"].is_text("ftrl")) {
    table["learning_rate"].Expected("a number above 0, since ftrl divides by it");
  }
  ReadLimits(table, config);
  return config;
}

}  // namespace

absl::StatusOr<TableConfigs> ParseTableConfigs(absl::string_view text) {
  ASSIGN_OR_RETURN(const ConfigValue root, ConfigValue::Parse(text));
  if (root["format_version"].Whole(1, kMaxWhole) > kFormatVersion) {
    return BadInput("its format_version is newer than ", kFormatVersion, "; upgrade blockmap");
  }
  root.AllowOnly({"format_version", "tables"});
  if (!root["tables"].is_given()) root.Fault("must have \"tables\": {NAME: {...}}");
  TableConfigs configs;
  for (const auto& member : root["tables"].Members()) {
    configs[member.first] = ReadTable(member.second);
  }
  RETURN_IF_ERROR(root.Faults());
  return configs;
}

absl::StatusOr<std::string> ReadTableConfigText(const std::filesystem::path& path) {
  if (path.empty()) return "";
  ASSIGN_OR_RETURN(std::string text, ReadFileStart(path, kMaxConfigBytes + 1));
  const absl::StatusOr<TableConfigs> configs =
      std::ssize(text) > kMaxConfigBytes
          ? BadInput("the file has more than ", BytesText(kMaxConfigBytes))
          : ParseTableConfigs(text);
  RETURN_IF_ERROR(InContext("the table configuration " + Quote(path.string()), configs.status()));
  return text;
}

}  // namespace blockmap
