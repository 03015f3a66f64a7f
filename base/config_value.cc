#include "base/config_value.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/abridge.h"
#include "base/json_reader.h"
#include "base/nearest.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMaxDepth = 8;
constexpr int64_t kMaxValues = 10'000'000;
constexpr size_t kMaxShownFaults = 20;
constexpr size_t kMaxShownBytes = 60;

const Json kAbsent;

std::string Shown(const Json& json) {
  if (json.is_object()) return "an object";
  if (json.is_array()) return json.empty() ? "an empty list" : "a list";
  if (!json.is_string()) return json.dump();
  const auto& text = json.get_ref<const std::string&>();
  return text.size() > kMaxShownBytes ? "a long text" : "the text " + Quote(text);
}

absl::Status Refusal(const JsonFault& fault) {
  switch (fault.kind) {
    case JsonFault::kTooDeep:
      return BadInput("lists and objects may be nested at most ", kMaxDepth, " deep");
    case JsonFault::kRepeatedKey:
      return BadInput(fault.message, "; remove one");
    case JsonFault::kTooLarge:
      return BadInput(fault.message);
    default:
      return BadInput("the file is not JSON: ", fault.details);
  }
}

// Each value carries its place, so a long key must not be copied to all that lie below it.
std::string PlaceOfMember(const std::string& place, absl::string_view key) {
  return absl::StrCat(place, place.empty() ? "" : ".", QuoteIfOdd(Abridged(key)));
}

}  // namespace

struct ConfigValue::File {
  Json root;
  std::vector<std::string> shown_faults;
  size_t faults = 0;
};

absl::StatusOr<ConfigValue> ConfigValue::Parse(absl::string_view text) {
  if (absl::StripAsciiWhitespace(text).empty()) return BadInput("the file is empty");
  // The parser would take a NUL for the end of the file.
  if (absl::StrContains(text, '\0') || !IsUtf8(text)) {
    return BadInput("the file is not UTF-8 text; save it as UTF-8");
  }
  JsonDocument document =
      ReadJson(text, {.max_depth = kMaxDepth, .max_values = kMaxValues, .allows_comments = true});
  if (document.fault) return Refusal(*document.fault);
  const auto file = std::make_shared<File>();
  file->root = std::move(document.root);
  if (!file->root.is_object()) return BadInput("the file must hold one object, in { and }");
  return ConfigValue(file, &file->root, "");
}

bool ConfigValue::is_given() const { return !json_->is_null(); }
bool ConfigValue::is_object() const { return json_->is_object(); }
bool ConfigValue::is_list() const { return json_->is_array(); }
bool ConfigValue::is_number() const { return json_->is_number(); }

bool ConfigValue::is_text(absl::string_view text) const {
  return json_->is_string() && absl::EqualsIgnoreCase(json_->get_ref<const std::string&>(), text);
}

void ConfigValue::AllowOnly(const std::vector<absl::string_view>& keys) const {
  for (const auto& member : Members()) {
    const std::string& key = member.first;
    if (std::ranges::find(keys, key) != keys.end()) continue;
    if (file_->faults >= kMaxShownFaults) {
      ++file_->faults;
      continue;
    }
    const absl::string_view nearest = Nearest(key, keys);
    Fault(absl::StrCat("has the unknown key ", Quote(Abridged(key)),
                       nearest.empty() ? "" : "; the nearest known one is " + Quote(nearest)));
  }
}

ConfigValue ConfigValue::operator[](absl::string_view key) const {
  const auto found = json_->find(std::string(key));
  return {file_, found == json_->end() ? &kAbsent : &*found, PlaceOfMember(place_, key)};
}

std::vector<std::pair<std::string, ConfigValue>> ConfigValue::Members() const {
  std::vector<std::pair<std::string, ConfigValue>> members;
  if (!is_object()) {
    Expected("an object, in { and }");
    return members;
  }
  for (const auto& [key, json] : json_->get_ref<const Json::object_t&>()) {
    members.emplace_back(key, ConfigValue(file_, &json, PlaceOfMember(place_, key)));
  }
  return members;
}

std::vector<ConfigValue> ConfigValue::Items() const {
  std::vector<ConfigValue> items;
  if (!is_list()) return items;
  for (const Json& json : *json_) {
    items.push_back({file_, &json, absl::StrCat(place_, "[", items.size(), "]")});
    if (json.is_null()) items.back().Fault("is null; remove it");
  }
  return items;
}

std::optional<bool> ConfigValue::Switch() const {
  if (!json_->is_boolean()) return Expected("true or false");
  return json_->get<bool>();
}

std::optional<int64_t> ConfigValue::Whole(int64_t least, int64_t most) const {
  const double number = is_number() ? json_->get<double>() : NAN;
  if (number != std::floor(number) || number < least || number > most) {
    return Expected(absl::StrCat("a whole number from ", least, " to ", most));
  }
  return static_cast<int64_t>(number);
}

std::optional<double> ConfigValue::Number() const {
  if (!is_number()) return Expected("a number");
  return json_->get<double>();
}

std::optional<double> ConfigValue::Number(double least, double most) const {
  if (!is_number() || json_->get<double>() < least || json_->get<double>() > most) {
    return Expected(absl::StrCat("a number from ", least, " to ", static_cast<int64_t>(most)));
  }
  return json_->get<double>();
}

std::optional<std::string> ConfigValue::Text() const {
  if (!json_->is_string() || is_text("")) return Expected("a text that is not empty");
  return Word();
}

std::optional<std::string> ConfigValue::OneOf(const std::vector<absl::string_view>& choices) const {
  for (const absl::string_view choice : choices) {
    if (is_text(choice)) return std::string(choice);
  }
  return Expected(absl::StrCat("\"", absl::StrJoin(choices, "\" or \""), "\""));
}

std::optional<std::string> ConfigValue::Word() const {
  if (is_number() || json_->is_boolean()) return json_->dump();
  if (!json_->is_string()) return Expected("a text, a number, true or false");
  std::string word = json_->get<std::string>();
  if (absl::StrContains(word, '\0')) return Expected("one without NUL, which no argument can hold");
  return word;
}

std::vector<std::string> ConfigValue::Words() const {
  if (!is_list()) Expected(R"(a list of words, such as ["python", "train.py"])");
  std::vector<std::string> words;
  for (const ConfigValue& item : Items()) words.push_back(item.Word().value_or(""));
  return words;
}

void ConfigValue::Fault(absl::string_view message) const {
  if (++file_->faults > kMaxShownFaults) return;
  file_->shown_faults.push_back(absl::StrCat(place_.empty() ? "the file" : place_, " ", message));
}

std::nullopt_t ConfigValue::Expected(absl::string_view wanted) const {
  if (is_given()) Fault(absl::StrCat("is ", Shown(*json_), "; give ", wanted));
  return std::nullopt;
}

absl::Status ConfigValue::Faults() const {
  const std::vector<std::string>& shown = file_->shown_faults;
  if (shown.size() <= 1) return shown.empty() ? absl::OkStatus() : BadInput(shown[0]);
  return BadInput(file_->faults, " faults:\n  ", absl::StrJoin(shown, "\n  "),
                  shown.size() < file_->faults ? "\n  ..." : "");
}

}  // namespace blockmap
