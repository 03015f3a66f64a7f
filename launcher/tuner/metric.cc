#include "launcher/tuner/metric.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/charconv.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace blockmap::tuner {
namespace {

constexpr size_t kNowhere = absl::string_view::npos;
constexpr size_t kMaxNumberBytes = 64;
constexpr const char* kBlanks = " \t";

std::string WithoutColours(absl::string_view line) {
  std::string plain;
  for (size_t at = line.find("\x1b["); at != kNowhere; at = line.find("\x1b[")) {
    plain.append(line.data(), at);
    line.remove_prefix(std::min(line.find_first_not_of("0123456789;?", at + 2), line.size() - 1) +
                       1);
  }
  return plain.append(line.data(), line.size());
}

void Skip(absl::string_view& text, const char* letters) {
  text.remove_prefix(std::min(text.find_first_not_of(letters), text.size()));
}

bool IsWordLetter(char letter) { return absl::ascii_isalnum(letter) || letter == '_'; }

bool StartsWithWord(absl::string_view text) { return !text.empty() && IsWordLetter(text[0]); }

// "avg_loss", "eval/loss" and "val-loss" are other figures than "loss", and "--loss" is a flag.
bool EndsInName(absl::string_view text) {
  return !text.empty() && (IsWordLetter(text.back()) || absl::StrContains("/-.", text.back()));
}

// Takes a number from the start of `text`.
std::optional<double> TakeNumber(absl::string_view& text) {
  absl::ConsumePrefix(&text, "+");
  std::string spelled(text.substr(0, kMaxNumberBytes));
  double number = 0;
  const auto read = [&] {
    const char* start = spelled.data();
    return static_cast<size_t>(absl::from_chars(start, start + spelled.size(), number).ptr - start);
  };
  size_t length = read();
  if (length == 0) return std::nullopt;
  size_t commas = 0;
  const auto digits_from = [&](size_t at) {
    return std::min(spelled.find_first_not_of("0123456789", at), spelled.size()) - at;
  };
  while (spelled[length] == ',' && digits_from(length + 1) > 0) {
    const size_t sign = spelled[0] == '-' ? 1 : 0;
    const bool groups_thousands = digits_from(length + 1) == 3 && spelled[sign] != '0' &&
                                  digits_from(sign) == length - sign &&
                                  (commas > 0 || length - sign <= 3);
    if (!groups_thousands) return std::numeric_limits<double>::quiet_NaN();
    spelled.erase(length, 1);
    ++commas;
    length = read();
  }
  text.remove_prefix(length + commas);
  if (!std::isfinite(number) && StartsWithWord(text)) return std::nullopt;  // "info"
  if (StartsWithWord(text) && !StartsWithWord(text.substr(1))) {
    if (absl::ConsumePrefix(&text, "k") || absl::ConsumePrefix(&text, "K")) return number * 1e3;
    if (absl::ConsumePrefix(&text, "M")) return number * 1e6;
  }
  return number;
}

std::optional<double> NumberAtEnd(absl::string_view text) {
  text.remove_prefix(text.size() - std::min(text.size(), kMaxNumberBytes));
  text = absl::StripTrailingAsciiWhitespace(text);
  text.remove_prefix(text.find_last_of(" \t([|:=") + 1);
  const std::optional<double> number = TakeNumber(text);
  return text.empty() ? number : std::nullopt;
}

struct Reading {
  double value = 0;
  absl::string_view rest;
};

// "name: 5" or "name=5" anywhere comes before "name 5", and that before "5 name".
std::optional<Reading> Read(absl::string_view line, absl::string_view name) {
  std::optional<Reading> after_blank;
  std::optional<Reading> before_name;
  for (size_t at = line.find(name); at != kNowhere; at = line.find(name, at + 1)) {
    const absl::string_view before = line.substr(0, at);
    absl::string_view rest = line.substr(at + name.size());
    if (StartsWithWord(rest)) continue;
    const bool follows_blank = !rest.empty() && absl::ascii_isblank(rest[0]);
    Skip(rest, "\"'");
    Skip(rest, kBlanks);
    const bool is_assigned = absl::StartsWith(rest, ":") || absl::StartsWith(rest, "=");
    if (is_assigned) {
      Skip(rest, ":= \t\"'[");
      if (absl::ConsumePrefix(&rest, "tensor(")) Skip(rest, "[");
    } else if (const std::optional<double> number = NumberAtEnd(before); number && !before_name) {
      before_name = {*number, rest};
    }
    if (EndsInName(before) || !(is_assigned || follows_blank)) continue;
    const std::optional<double> number = TakeNumber(rest);
    if (number && is_assigned) return Reading{*number, rest};
    if (number && !after_blank) after_blank = {*number, rest};
  }
  return after_blank ? after_blank : before_name;
}

}  // namespace

std::optional<double> MetricValue(absl::string_view line, absl::string_view name) {
  if (!absl::StrContains(line, name)) return std::nullopt;
  const std::string plain = WithoutColours(line);
  const std::optional<Reading> reading = Read(plain, name);
  return reading ? std::optional(reading->value) : std::nullopt;
}

std::optional<double> ReservedMegabytes(absl::string_view line) {
  std::optional<Reading> reading = Read(line, "max_mem_reserved");
  if (!reading || !std::isfinite(reading->value)) return std::nullopt;
  Skip(reading->rest, kBlanks);
  // Without a unit it may be bytes, as in older logs.
  const bool has_unit =
      absl::StartsWith(reading->rest, "MB") || absl::StartsWith(reading->rest, "MiB");
  return has_unit ? std::optional(reading->value) : std::nullopt;
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
}

std::optional<double> Summary(std::span<const double> values) {
  const std::span<const double> later = values.subspan(values.size() / 2);
  if (later.empty() || !std::ranges::all_of(later, [](double x) { return std::isfinite(x); })) {
    return std::nullopt;
  }
  return Median({later.begin(), later.end()});
}

std::vector<double> MetricCurve(std::span<const double> values) {
  std::vector<double> curve;
  for (size_t count = kFirstCurvePoint; count <= values.size(); count *= 2) {
    const std::optional<double> summary = Summary(values.first(count));
    if (!summary) break;
    curve.push_back(*summary);
  }
  return curve;
}

std::string MegabytesText(int64_t bytes) {
  // Rounded down, so that a peak below a limit is never shown as reaching it.
  const int64_t tenths = bytes * 10 / kMegabyte;
  return tenths % 10 == 0 ? absl::StrCat(tenths / 10) : absl::StrCat(tenths / 10, ".", tenths % 10);
}

std::string MetricText(double metric) {
  const bool is_large = std::abs(metric) >= 1e5 && std::abs(metric) < 1e15;
  return is_large ? absl::StrFormat("%.0f", metric) : absl::StrFormat("%.6g", metric);
}

}  // namespace blockmap::tuner
