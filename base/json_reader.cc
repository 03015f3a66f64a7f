#include "base/json_reader.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/abridge.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap {
namespace {

using Json = nlohmann::ordered_json;
using Members = std::vector<std::pair<std::string, Json>>;

// At an error the library spells out each line break and tab since the last string or number, in
// eight bytes and with a call of snprintf.
constexpr int64_t kMaxLineBreaks = 4'000'000;

struct Position {
  absl::string_view rest;
  int64_t line_breaks = 0;  // And tabs, since the last string or number.
};

// Lets us see, and limit, how far the library has read. It only ever compares with the end.
struct Cursor {
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = char;

  char operator*() const { return position->rest.front(); }
  Cursor& operator++() {
    position->line_breaks += static_cast<uint8_t>(**this) < ' ' ? 1 : 0;
    position->rest.remove_prefix(1);
    return *this;
  }
  bool operator==(const Cursor& /*end*/) const {
    return position->rest.empty() || position->line_breaks > kMaxLineBreaks;
  }

  Position* position;
};

// Null if all keys differ.
const std::string* RepeatedKey(const Members& members) {
  constexpr size_t kFewMembers = 16;  // Comparing so few is quicker than hashing them.
  absl::flat_hash_set<absl::string_view> seen;
  for (auto member = members.begin(); member != members.end(); ++member) {
    const auto has_its_key = [&](const auto& other) { return other.first == member->first; };
    if (members.size() <= kFewMembers ? std::any_of(members.begin(), member, has_its_key)
                                      : !seen.insert(member->first).second) {
      return &member->first;
    }
  }
  return nullptr;
}

// Less the library's "[json.exception.parse_error.101] ", and less its echo of the file's bytes.
std::string Details(const Json::exception& error) {
  absl::string_view reason = error.what();
  reason.remove_prefix(reason.find("] ") + 2);
  return std::string(reason.substr(0, std::min(reason.find("; last read"), size_t{200})));
}

// Gets the library's events. A method that returns false has noted a fault, and ends the parsing.
class TreeBuilder final : public nlohmann::json_sax<Json> {
 public:
  TreeBuilder(absl::string_view text, const JsonOptions& options)
      : text_(text), options_(options), position_{text} {}

  JsonDocument Run() && {
    Json::sax_parse(Cursor{&position_}, Cursor{&position_}, this, Json::input_format_t::json,
                    /*strict=*/!options_.allows_more_text, options_.allows_comments);
    if (position_.line_breaks > kMaxLineBreaks) {
      Fail(JsonFault::kTooLarge, "the JSON has more than ", kMaxLineBreaks,
           " line breaks and tabs in a row");
    }
    document_.bytes = text_.size() - position_.rest.size();
    return std::move(document_);
  }

  bool null() override { return Count() && Add(nullptr); }
  bool boolean(bool value) override { return Count() && Add(value); }
  bool number_integer(int64_t value) override { return AddToken(value); }
  bool number_unsigned(uint64_t value) override { return AddToken(value); }
  bool number_float(double value, const std::string& /*text*/) override { return AddToken(value); }
  bool string(std::string& value) override { return AddToken(value); }
  bool binary(Json::binary_t& /*value*/) override { return false; }  // Text has none.
  bool start_object(size_t /*size*/) override { return Open(/*is_object=*/true); }
  bool start_array(size_t /*size*/) override { return Open(/*is_object=*/false); }

  bool key(std::string& key) override {
    position_.line_breaks = 0;
    place_.back().key = key;
    return true;
  }

  bool end_object() override {
    place_.pop_back();
    Container& container = containers_[place_.size()];
    if (const std::string* key = RepeatedKey(container.members)) {
      return Fail(JsonFault::kRepeatedKey, "the key ", Quote(Abridged(*key)),
                  " stands twice in one object");
    }
    // An ordered object is a vector, whose own insertion would search it for each key.
    Json object = Json::object();
    auto& members = object.get_ref<Json::object_t&>();
    members.reserve(container.members.size());
    for (auto& [key, value] : container.members) {
      members.emplace_back(std::move(key), std::move(value));
    }
    container.members.clear();
    if (place_.empty() || !options_.take || !options_.take(place_, object)) {
      return Add(std::move(object));
    }
    values_ = container.values_before;
    ++place_.back().index;
    return true;
  }

  bool end_array() override {
    place_.pop_back();
    return Add(std::exchange(containers_[place_.size()].items, {}));
  }

  bool parse_error(size_t byte, const std::string& /*token*/,
                   const Json::exception& error) override {
    if (dynamic_cast<const Json::out_of_range*>(&error) != nullptr) {
      Fail(JsonFault::kOverflow, "a number in ", Field(), " overflows");
    } else if (byte > text_.size()) {
      Fail(JsonFault::kCutShort, "the JSON is cut short");
    } else {
      const absl::string_view before = text_.substr(0, std::max<size_t>(byte, 1) - 1);
      Fail(JsonFault::kSyntax, "not valid JSON at line ", std::ranges::count(before, '\n') + 1);
    }
    document_.fault->details = Details(error);
    return false;
  }

 private:
  // A list or an object that has not ended yet.
  struct Container {
    bool is_object = false;
    int64_t values_before = 0;
    Json::array_t items;
    Members members;
  };

  template <typename... Pieces>
  bool Fail(JsonFault::Kind kind, const Pieces&... pieces) {
    document_.fault = JsonFault{kind, absl::StrCat(pieces...)};
    return false;
  }

  // The outermost field that is being read.
  std::string Field() const {
    if (place_.empty() || place_[0].key.empty()) return "the JSON";
    return "field " + QuoteIfOdd(Abridged(place_[0].key));
  }

  bool Count() {
    const int64_t siblings = place_.empty() ? 0 : place_.back().index;
    if (++values_ <= options_.max_values && siblings < options_.max_values) return true;
    return Fail(JsonFault::kTooLarge, Field(), " goes past the limit of ", options_.max_values,
                " values");
  }

  bool Open(bool is_object) {
    if (std::ssize(place_) == options_.max_depth) {
      return Fail(JsonFault::kTooDeep, Field(), " is nested more than ", options_.max_depth,
                  " deep");
    }
    if (containers_.size() == place_.size()) containers_.emplace_back();
    containers_[place_.size()].is_object = is_object;
    containers_[place_.size()].values_before = values_;
    if (!Count()) return false;
    place_.emplace_back();
    return true;
  }

  bool AddToken(Json value) {
    position_.line_breaks = 0;
    return Count() && Add(std::move(value));
  }

  bool Add(Json value) {
    if (place_.empty()) {
      document_.root = std::move(value);
      return true;
    }
    Container& parent = containers_[place_.size() - 1];
    if (parent.is_object) {
      parent.members.emplace_back(std::move(place_.back().key), std::move(value));
    } else {
      parent.items.push_back(std::move(value));
    }
    ++place_.back().index;
    return true;
  }

  const absl::string_view text_;
  const JsonOptions& options_;
  Position position_;
  std::vector<JsonStep> place_;
  std::vector<Container> containers_;  // By depth. Those beyond `place_` are kept for their memory.
  int64_t values_ = 0;
  JsonDocument document_;
};

}  // namespace

JsonDocument ReadJson(absl::string_view text, const JsonOptions& options) {
  return TreeBuilder(text, options).Run();
}

absl::Status CheckStartsAsJsonObject(absl::string_view start) {
  start = absl::StripLeadingAsciiWhitespace(absl::StripPrefix(start, "\xEF\xBB\xBF"));
  if (absl::StartsWith(start, "{")) return absl::OkStatus();
  return BadInput("it does not start with {; give a JSON file, saved as UTF-8");
}

}  // namespace blockmap
