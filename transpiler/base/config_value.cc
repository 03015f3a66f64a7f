#include "transpiler/base/config_value.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "transpiler/base/nearest.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMostDepth = 8;
constexpr size_t kMostShownFaults = 20;
constexpr size_t kMostShownBytes = 60;

const Json kAbsent;

std::string Shown(const Json& json) {
  if (json.is_object()) return "an object";
  if (json.is_array()) return json.empty() ? "an empty list" : "a list";
  if (!json.is_string()) return json.dump();
  const auto& text = json.get_ref<const std::string&>();
  return text.size() > kMostShownBytes ? "a long text" : "the text " + Quote(text);
}

// Less the library's "[json.exception.parse_error.101] ", and less its echo of the file's bytes.
std::string Reason(const Json::exception& error) {
  absl::string_view reason = error.what();
  reason.remove_prefix(reason.find("] ") + 2);
  return std::string(reason.substr(0, std::min(reason.find("; last read"), size_t{200})));
}

}  // namespace

struct ConfigValue::File {
  Json root;
  std::vector<std::string> faults;
};

absl::StatusOr<ConfigValue> ConfigValue::Parse(absl::string_view text) {
  if (absl::StripAsciiWhitespace(text).empty()) return BadInput("the file is empty");
  // The parser would take a NUL for the end of the file.
  if (absl::StrContains(text, '\0') || !IsUtf8(text)) {
    return BadInput("the file is not UTF-8 text; save it as UTF-8");
  }
  std::vector<std::set<std::string>> keys(kMostDepth + 1);
  absl::Status status;
  const auto check = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth >= kMostDepth) {
      status.Update(BadInput("lists and objects may be nested at most ", kMostDepth, " deep"));
    } else if (event == Json::parse_event_t::object_start) {
      keys[depth + 1].clear();
    } else if (event == Json::parse_event_t::key &&
               !keys[depth].insert(parsed.get<std::string>()).second) {
      status.Update(BadInput("the key ", Quote(parsed.get<std::string>()),
                             " stands twice in one object; remove one"));
    }
    return status.ok();
  };
  const auto file = std::make_shared<File>();
  try {
    file->root = Json::parse(text, check, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    status.Update(BadInput("the file is not JSON: ", Reason(error)));
  }
  RETURN_IF_ERROR(status);
  if (!file->root.is_object()) return BadInput("the file must hold one object, in { and }");
  return ConfigValue(file, &file->root, "");
}

bool ConfigValue::is_given() const { return !json_->is_null(); }
bool ConfigValue::is_object() const { return json_->is_object(); }
bool ConfigValue::is_list() const { return json_->is_array(); }
bool ConfigValue::is_number() const { return json_->is_number(); }

bool ConfigValue::is_text(absl::string_view text) const {
  return json_->is_string() && absl::EqualsIgnoreCase(json_->get<std::string>(), text);
}

void ConfigValue::AllowOnly(const std::vector<absl::string_view>& keys) const {
  for (const auto& member : Members()) {
    const std::string& key = member.first;
    if (std::ranges::find(keys, key) != keys.end()) continue;
    Fault(absl::StrCat("has the unknown key ", Quote(key), "; the nearest known one is ",
                       Quote(Nearest(key, keys))));
  }
}

ConfigValue ConfigValue::operator[](absl::string_view key) const {
  const auto found = json_->find(std::string(key));
  return {file_, found == json_->end() ? &kAbsent : &*found,
          absl::StrCat(place_, place_.empty() ? "" : ".", QuoteIfOdd(key))};
}

std::vector<std::pair<std::string, ConfigValue>> ConfigValue::Members() const {
  std::vector<std::pair<std::string, ConfigValue>> members;
  if (!is_object()) {
    Expected("an object, in { and }");
    return members;
  }
  for (const auto& member : json_->items())
    members.emplace_back(member.key(), (*this)[member.key()]);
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
  file_->faults.push_back(absl::StrCat(place_.empty() ? "the file" : place_, " ", message));
}

std::nullopt_t ConfigValue::Expected(absl::string_view wanted) const {
  if (is_given()) Fault(absl::StrCat("is ", Shown(*json_), "; give ", wanted));
  return std::nullopt;
}

absl::Status ConfigValue::Faults() const {
  const std::vector<std::string>& faults = file_->faults;
  if (faults.size() <= 1) return faults.empty() ? absl::OkStatus() : BadInput(faults[0]);
  const size_t shown = std::min(faults.size(), kMostShownFaults);
  return BadInput(faults.size(), " faults:\n  ",
                  absl::StrJoin(faults.begin(), faults.begin() + shown, "\n  "),
                  shown < faults.size() ? "\n  ..." : "");
}

}  // namespace blockmap
