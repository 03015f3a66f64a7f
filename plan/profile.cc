#include "plan/profile.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/json_reader.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/map_json.h"

namespace blockmap {
namespace {

using Json = nlohmann::ordered_json;

constexpr absl::string_view kFormat = "blockmap-profile";
constexpr absl::string_view kHead = R"({"format": "blockmap-profile", )";
constexpr const char* kProfileRemedy = "; run with --write-profile for a fresh one";

const Json& Field(const Json& object, const char* key) {
  static const Json kAbsent;
  const auto found = object.find(key);
  return found == object.end() ? kAbsent : *found;
}

// JSON has one kind of number, and some tools write 16 as 16.0. Below 2^53 that is exact.
absl::StatusOr<int64_t> Count(const Json& value, const char* what, int64_t least) {
  const double number = value.is_number() ? value.get<double>() : -1;
  if (number >= static_cast<double>(least) && number < 0x1p53 && std::trunc(number) == number) {
    return static_cast<int64_t>(number);
  }
  return BadInput(what, " must be a whole number from ", least, " to 2^53");
}

absl::Status CheckFormat(const Json& entry) {
  const Json& format = Field(entry, "format");
  if (!format.is_string() || format.get<std::string>() != kFormat) {
    return BadInput(R"(not a profile, which has "format": ")", kFormat, "\"", kProfileRemedy);
  }
  ASSIGN_OR_RETURN(const int64_t version,
                   Count(Field(entry, "format_version"), "format_version", 1));
  if (version > kProfileFormatVersion) {
    return BadInput("format_version ", version, " is newer than ", kProfileFormatVersion,
                    ", which this blockmap reads; upgrade blockmap");
  }
  return absl::OkStatus();
}

absl::Status ReadRanges(const Json& json, ProfileEntry::Table& table) {
  ASSIGN_OR_RETURN(table.rows, Count(Field(json, "rows"), "rows", 1));
  const Json& ranges = Field(json, "ranges");
  const auto is_triple = [](const Json& range) { return range.is_array() && range.size() == 3; };
  if (!ranges.is_array() || !std::all_of(ranges.begin(), ranges.end(), is_triple)) {
    return BadInput("ranges must be a list of [first row, rows, touches]");
  }
  for (const Json& range : ranges) {
    ASSIGN_OR_RETURN(const int64_t first, Count(range[0], "a range's first row", 0));
    ASSIGN_OR_RETURN(const int64_t rows, Count(range[1], "a range's rows", 1));
    ASSIGN_OR_RETURN(const int64_t touches, Count(range[2], "a range's touches", 0));
    if (first + rows > table.rows) {
      return BadInput("the range from row ", first, " ends past its ", table.rows, " rows");
    }
    table.ranges.push_back({first, rows, touches});
  }
  return absl::OkStatus();
}

absl::Status ReadTable(const Json& json, ProfileEntry::Table& table) {
  const Json& name = Field(json, "name");
  if (!name.is_string()) return BadInput("a table's name must be a string");
  table.name = name.get<std::string>();
  return InContext("table " + Quote(table.name), ReadRanges(json, table));
}

class ProfileReader {
 public:
  // Converts an entry's tables as they are parsed, since a tree of thousands would take gigabytes.
  bool Take(std::span<const JsonStep> place, const Json& object) {
    if (place.size() != 2 || place[0].key != "tables") return false;
    if (table_fault_.ok()) table_fault_ = ReadTable(object, tables_.emplace_back());
    return true;
  }

  // `entry` is what Take has left of one.
  absl::Status Add(const Json& entry) {
    RETURN_IF_ERROR(CheckFormat(entry));
    const Json& plan = Field(entry, "plan");
    const Json& tables = Field(entry, "tables");
    if (!plan.is_string()) return BadInput("plan must be a string");
    if (!tables.is_array()) return BadInput("tables must be a list");
    if (plan_.empty()) plan_ = plan.get<std::string>();
    if (plan_ != plan.get<std::string>()) {
      return BadInput("it is of another plan than entry 1; join only the files of one run");
    }
    ASSIGN_OR_RETURN(const int64_t steps, Count(Field(entry, "trainer_steps"), "trainer_steps", 1));
    if (!tables.empty()) return BadInput("tables must be a list of objects");
    RETURN_IF_ERROR(table_fault_);
    for (const ProfileEntry::Table& table : std::exchange(tables_, {})) {
      RETURN_IF_ERROR(AddTable(table, steps));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Profile> Finish() && {
    for (auto& [name, ranges] : profile_) {
      std::ranges::sort(ranges, {}, &RangeRate::first_row);
      RETURN_IF_ERROR(CheckTiling(name, ranges));
    }
    return std::move(profile_);
  }

 private:
  absl::Status AddTable(const ProfileEntry::Table& table, int64_t steps) {
    if (rows_.try_emplace(table.name, table.rows).first->second != table.rows) {
      return BadInput("table ", Quote(table.name), ": its rows are not those of an earlier entry");
    }
    std::vector<RangeRate>& rates = profile_[table.name];
    for (const TouchedRange& range : table.ranges) {
      rates.push_back({range.first_row, range.first_row + range.rows,
                       static_cast<double>(range.touches) / static_cast<double>(steps)});
    }
    return absl::OkStatus();
  }

  absl::Status CheckTiling(const std::string& name, const std::vector<RangeRate>& ranges) const {
    int64_t end = 0;
    const auto gap = [&](int64_t next) {
      return BadInput("no entry has rows ", end, "-", next - 1, " of ", Quote(name),
                      "; if the pservers wrote to disks of their own, join their files with cat");
    };
    for (const RangeRate& range : ranges) {
      if (range.first_row > end) return gap(range.first_row);
      if (range.first_row < end) {
        return BadInput("row ", range.first_row, " of ", Quote(name),
                        " is there twice; keep one entry of each pserver");
      }
      end = range.end_row;
    }
    return end == rows_.at(name) ? absl::OkStatus() : gap(rows_.at(name));
  }

  std::vector<ProfileEntry::Table> tables_;  // Of the entry that is being parsed.
  absl::Status table_fault_;
  std::string plan_;
  std::map<std::string, int64_t> rows_;
  Profile profile_;
};

// What follows "entry 3". The fault's own line would count from that entry.
std::string FaultText(const JsonFault& fault) {
  if (fault.kind == JsonFault::kCutShort) return " is cut short";
  return fault.kind == JsonFault::kSyntax ? " is not valid JSON" : ": " + fault.message;
}

void AppendTable(std::string* text, const ProfileEntry::Table& table) {
  const auto append_range = [](std::string* out, const TouchedRange& range) {
    absl::StrAppend(out, "[", range.first_row, ",", range.rows, ",", range.touches, "]");
  };
  absl::StrAppend(text, R"({"name": )", JsonString(table.name), R"(, "rows": )", table.rows,
                  R"(, "ranges": [)", absl::StrJoin(table.ranges, ",", append_range), "]}");
}

}  // namespace

// Lines are told apart by how they begin, so that no pserver parses the others' figures.
std::string WithEntry(absl::string_view text, const ProfileEntry& entry) {
  const std::string of_plan = absl::StrCat(kHead, R"("format_version": )", kProfileFormatVersion,
                                           R"(, "plan": )", JsonString(entry.plan), ", ");
  const std::string of_pserver = absl::StrCat(of_plan, R"("pserver": )", entry.pserver, ", ");
  std::string result;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    if (absl::StartsWith(line, of_plan) && !absl::StartsWith(line, of_pserver)) {
      absl::StrAppend(&result, line, "\n");
    }
  }
  absl::StrAppend(&result, of_pserver, R"("trainer_steps": )", entry.trainer_steps,
                  R"(, "tables": [)", absl::StrJoin(entry.tables, ", ", AppendTable), "]}\n");
  return result;
}

bool IsProfileOrEmpty(absl::string_view text) {
  return text.empty() || absl::StartsWith(text, kHead);
}

absl::StatusOr<Profile> ParseProfile(absl::string_view text) {
  if (absl::StartsWith(text, "\xFF\xFE") || absl::StartsWith(text, "\xFE\xFF")) {
    return BadInput("the file is UTF-16 text; save it as UTF-8");
  }
  ProfileReader reader;
  const auto take = [&](std::span<const JsonStep> place, const Json& object) {
    return reader.Take(place, object);
  };
  const JsonOptions options = {.allows_more_text = true, .take = take};
  int entries = 0;
  while (!(text = absl::StripLeadingAsciiWhitespace(text)).empty()) {
    const std::string context = absl::StrCat("entry ", ++entries);
    const JsonDocument entry = ReadJson(text, options);
    if (entry.fault) return BadInput(context, FaultText(*entry.fault), kProfileRemedy);
    RETURN_IF_ERROR(InContext(context, reader.Add(entry.root)));
    text.remove_prefix(entry.bytes);
  }
  if (entries == 0)
    return BadInput("the file is empty, as after a run that took no step", kProfileRemedy);
  return std::move(reader).Finish();
}

}  // namespace blockmap
