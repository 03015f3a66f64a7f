#include "launcher/tuner/dimensions.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "launcher/launch/params.h"

namespace blockmap::tuner {
namespace {

constexpr size_t kMaxValues = 64;
constexpr size_t kMaxDimensions = 32;
constexpr int kMaxSettings = 10'000;
constexpr int kMaxPlans = 256;  // All are made before the first trial.

struct WholeDimension {
  const char* key;
  int64_t most;
  std::vector<int64_t> automatic;
  bool range_doubles = false;
  bool memory_grows = false;
};

// By size if all are numbers, and as listed otherwise.
std::vector<int> Ranks(const std::vector<std::string>& values, bool& are_numbers) {
  std::vector<double> numbers(values.size());
  are_numbers = true;
  for (size_t i = 0; i < values.size(); ++i) {
    are_numbers =
        are_numbers && absl::SimpleAtod(values[i], &numbers[i]) && !std::isnan(numbers[i]);
  }
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  if (are_numbers) std::ranges::stable_sort(order, {}, [&](int i) { return numbers[i]; });
  std::vector<int> ranks(values.size());
  for (int rank = 0; rank < std::ssize(order); ++rank) ranks[order[rank]] = rank;
  return ranks;
}

// Checks the values that were read from `source`, and orders them where that has a meaning.
Dimension Finished(Dimension dimension, const ConfigValue& source) {
  std::set<std::string> seen;
  for (const std::string& value : dimension.values) {
    if (!seen.insert(value).second) source.Fault(absl::StrCat("lists ", Quote(value), " twice"));
  }
  if (dimension.values.size() > kMaxValues) {
    source.Fault(absl::StrCat("has more than ", kMaxValues, " values; list fewer"));
  }
  bool are_numbers = false;
  const std::vector<int> ranks = Ranks(dimension.values, are_numbers);
  if (are_numbers || dimension.memory_grows) dimension.ranks = ranks;
  return dimension;
}

// The items of a list, or the one value that stands in its place.
std::vector<ConfigValue> OneOrMore(const ConfigValue& source) {
  if (!source.is_list()) return {source};
  std::vector<ConfigValue> items = source.Items();
  if (items.empty()) source.Expected("at least one value");
  return items;
}

std::vector<int64_t> Range(const ConfigValue& source, int64_t lowest, int64_t highest,
                           bool doubles) {
  source.AllowOnly({"min", "max"});
  if (!source["min"].is_given() || !source["max"].is_given()) source.Fault("needs min and max");
  const std::optional<int64_t> least = source["min"].Whole(lowest, highest);
  const std::optional<int64_t> most = source["max"].Whole(least.value_or(lowest), highest);
  if (!least || !most) return {};
  std::vector<int64_t> numbers = {*least};
  while (numbers.back() < *most && numbers.size() <= kMaxValues) {
    numbers.push_back(std::min(*most, doubles ? 2 * numbers.back() : numbers.back() + 1));
  }
  return numbers;
}

Dimension ReadWhole(const ConfigValue& source, const WholeDimension& kind) {
  std::vector<int64_t> numbers;
  if (!source.is_given() || source.is_text("auto")) {
    numbers = kind.automatic;
  } else if (source.is_object()) {
    numbers = Range(source, 1, kind.most, kind.range_doubles);
  } else if (source.is_list() || source.is_number()) {
    for (const ConfigValue& item : OneOrMore(source)) {
      if (const std::optional<int64_t> number = item.Whole(1, kind.most))
        numbers.push_back(*number);
    }
  } else {
    source.Expected(R"("auto", a number, a list or {"min": 1, "max": 4})");
  }
  Dimension dimension = {.key = kind.key, .memory_grows = kind.memory_grows};
  for (const int64_t number : numbers) dimension.values.push_back(absl::StrCat(number));
  return Finished(dimension, source);
}

Dimension ReadTransport(const ConfigValue& source) {
  if (source.is_text("auto")) return {.key = kTransport, .values = {"auto", "tcp"}};
  Dimension dimension = {.key = kTransport};
  for (const ConfigValue& item : OneOrMore(source)) {
    if (const auto value = item.OneOf({"auto", "tcp"})) dimension.values.push_back(*value);
  }
  return Finished(dimension, source);
}

// Paddle's {"value": VALUES, ...}, or just the values.
Dimension ReadCustom(const std::string& key, const ConfigValue& source) {
  Dimension dimension = {.key = key};
  const bool has_options =
      source.is_object() && !source["min"].is_given() && !source["max"].is_given();
  const ConfigValue values = has_options ? source["value"] : source;
  if (has_options) {
    source.AllowOnly({"value", "prune", "memory_grows"});
    dimension.prunes_later = source["prune"].Switch().value_or(false);
    dimension.memory_grows = source["memory_grows"].Switch().value_or(false);
  }
  if (!values.is_given()) {
    source.Fault(R"(needs its values, as in {"value": [1, 2]})");
  } else if (values.is_text("auto")) {
    values.Expected(R"(its values, which the tuner cannot guess, or ["auto"] for that word)");
  } else if (values.is_object()) {
    for (const int64_t number : Range(values, -kMaxWhole, kMaxWhole, /*doubles=*/false)) {
      dimension.values.push_back(absl::StrCat(number));
    }
  } else {
    for (const ConfigValue& item : OneOrMore(values)) {
      if (const std::optional<std::string> word = item.Word()) dimension.values.push_back(*word);
    }
  }
  return Finished(dimension, values);
}

}  // namespace

void CheckParameterKey(const ConfigValue& parent, const std::string& key) {
  if (!launcher::IsParamKey(key)) {
    parent.Fault(
        absl::StrCat("has the key ", Quote(key),
                     "; a parameter's name starts with a letter, and goes on with letters, ",
                     "digits, _, - and ."));
  }
}

Space ReadSpace(const ConfigValue& root) {
  const WholeDimension pservers = {kPservers, 16'384, {1, 2, 4}};
  const std::vector<WholeDimension> optional = {
      {kMinBlockSize, kMaxWhole, {1 << 10, 1 << 13, 1 << 16, 1 << 19}, /*range_doubles=*/true},
      {kThreads, 1024, {1, 2, 4, 8}, /*range_doubles=*/false, /*memory_grows=*/true},
      {kBatchSize,
       1 << 30,
       {32, 64, 128, 256, 512},
       /*range_doubles=*/true,
       /*memory_grows=*/true}};

  std::vector<Dimension> dimensions = {ReadWhole(root[kPservers], pservers)};
  for (const WholeDimension& kind : optional) {
    if (root[kind.key].is_given()) dimensions.push_back(ReadWhole(root[kind.key], kind));
  }
  if (root[kTransport].is_given()) dimensions.push_back(ReadTransport(root[kTransport]));
  const ConfigValue custom = root["custom_search_dim"];
  for (const auto& [key, source] : custom.Members()) {
    CheckParameterKey(custom, key);
    if (!IsParameter(key) || (key == kBatchSize && root[kBatchSize].is_given())) {
      source.Fault(
          absl::StrCat("has the name of a built-in dimension; give it at the top level, "
                       "or write \"--",
                       key, "\" for a flag of your own command"));
    }
    dimensions.push_back(ReadCustom(key, source));
  }

  double settings = 1;
  int64_t plans = 1;
  for (const Dimension& dimension : dimensions) {
    settings *= std::ssize(dimension.values);
    if (dimension.key == kPservers || dimension.key == kMinBlockSize)
      plans *= std::ssize(dimension.values);
  }
  if (dimensions.size() > kMaxDimensions) {
    custom.Fault(absl::StrCat("makes more than ", kMaxDimensions, " dimensions; list fewer"));
  } else if (settings > kMaxSettings) {
    root.Fault(absl::StrCat("describes ", settings, " settings, and the limit is ", kMaxSettings,
                            "; list fewer values"));
  } else if (plans > kMaxPlans) {
    root.Fault(absl::StrCat("describes ", plans, " plans, and the limit is ", kMaxPlans,
                            "; list fewer pserver counts or block sizes"));
  } else if (settings > 0) {
    return Space(dimensions);
  }
  return Space();
}

}  // namespace blockmap::tuner
