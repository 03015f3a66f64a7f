#include "base/text.h"

#include <utf8.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

namespace blockmap {
namespace {

// Controls, line breaks, direction marks, and the no-break space, which a log reads as a space.
bool DisturbsALine(uint32_t code) {
  return code < 0x20 || (code >= 0x7F && code <= 0xA0) || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

bool IsUtf8(absl::string_view text) { return utf8::is_valid(text.begin(), text.end()); }

std::string Quote(absl::string_view name) {
  const bool is_utf8 = IsUtf8(name);
  std::string quoted = "'";
  while (!name.empty()) {
    const char* next = name.data();
    const uint32_t code = is_utf8 ? utf8::unchecked::next(next) : static_cast<uint8_t>(*next++);
    const size_t length = next - name.data();
    if (code == '\'' || code == '\\') {
      quoted += {'\\', name[0]};
    } else if (code == '\n') {
      quoted += "\\n";
    } else if (DisturbsALine(code) || (!is_utf8 && code >= 0x80) ||
               (code == ':' && absl::EndsWith(quoted, "block map"))) {
      quoted += code < 0x100 ? absl::StrFormat("\\x%02x", code) : absl::StrFormat("\\u%04x", code);
    } else {
      quoted.append(name.data(), length);
    }
    name.remove_prefix(length);
  }
  return quoted + "'";
}

std::string QuoteIfOdd(absl::string_view name) {
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("_.@/-", c); };
  return !name.empty() && std::ranges::all_of(name, plain) ? std::string(name) : Quote(name);
}

std::string ShapeText(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

std::string BytesText(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1023.95; ++unit) amount /= 1024;
  return absl::StrFormat("%.1f %s", amount, kUnits[unit]);
}

std::string Counted(int64_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string IndexRanges(std::span<const int> indexes) {
  std::string text;
  for (size_t first = 0, last = 0; first < indexes.size(); first = ++last) {
    while (last + 1 < indexes.size() && indexes[last + 1] == indexes[last] + 1) ++last;
    absl::StrAppend(&text, text.empty() ? "" : ", ", indexes[first]);
    if (last > first) absl::StrAppend(&text, "-", indexes[last]);
  }
  return text;
}

absl::StatusOr<int64_t> ParseBytes(absl::string_view text) {
  constexpr std::array<std::pair<const char*, double>, 10> kUnits = {{
      {"", 1},
      {"b", 1},
      {"kb", 1e3},
      {"mb", 1e6},
      {"gb", 1e9},
      {"tb", 1e12},
      {"kib", 0x1p10},
      {"mib", 0x1p20},
      {"gib", 0x1p30},
      {"tib", 0x1p40},
  }};
  const absl::string_view trimmed = absl::StripAsciiWhitespace(text);
  const size_t digits = std::min(trimmed.find_first_not_of("0123456789."), trimmed.size());
  std::string unit = absl::AsciiStrToLower(absl::StripAsciiWhitespace(trimmed.substr(digits)));
  if (absl::EndsWith(unit, "i")) unit += 'b';  // Kubernetes writes 4Gi.
  const auto* known = std::ranges::find_if(kUnits, [&](auto each) { return unit == each.first; });
  double amount = 0;
  if (known == kUnits.end() || !absl::SimpleAtod(trimmed.substr(0, digits), &amount)) {
    return BadInput(Quote(text), " is not a size; write it as 4GiB, 512MiB, 4GB or a byte count");
  }
  const double bytes = std::floor(amount * known->second);
  if (bytes < 1 || bytes > 0x1p62) return BadInput(Quote(text), " is not between 1 B and 4 EiB");
  return static_cast<int64_t>(bytes);
}

}  // namespace blockmap
