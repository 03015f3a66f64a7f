#include "launcher/launch/params.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::launcher {
namespace {

// Backslashes elsewhere stay as they are, so that patterns and Windows paths need no care.
std::vector<std::string> CutAtCommas(absl::string_view text) {
  std::vector<std::string> pieces(1);
  size_t backslashes = 0;
  for (const char c : text) {
    std::string& piece = pieces.back();
    if (c == ',') piece.erase(piece.size() - (backslashes + 1) / 2);
    if (c == ',' && backslashes % 2 == 0) {
      pieces.emplace_back();
    } else {
      piece += c;
    }
    backslashes = c == '\\' ? backslashes + 1 : 0;
  }
  return pieces;
}

}  // namespace

// Strict, so that the tail of a value with a bare comma is seldom taken for a key.
bool IsParamKey(absl::string_view key) {
  key = absl::StripPrefix(absl::StripPrefix(key, "-"), "-");
  const auto is_letter = [](char c) {
    return absl::ascii_isalpha(c) || c == '_' || !absl::ascii_isascii(c);
  };
  return !key.empty() && is_letter(key.front()) && std::ranges::all_of(key, [&](char c) {
    return is_letter(c) || absl::ascii_isdigit(c) || c == '-' || c == '.';
  });
}

absl::StatusOr<Params> ParseParams(absl::string_view text) {
  Params params;
  for (const std::string& piece : CutAtCommas(text)) {
    if (absl::StripAsciiWhitespace(piece).empty()) continue;
    const size_t colon = piece.find(':');
    const std::string key(absl::StripAsciiWhitespace(piece.substr(0, colon)));
    if (colon == std::string::npos || !IsParamKey(key)) {
      return BadInput(Quote(piece), " is not KEY:VALUE",
                      absl::StrContains(key, '=') ? "; write a colon in place of ="
                      : params.empty()            ? ""
                                                  : R"(; write a comma within a value as \,)");
    }
    params.push_back({key.starts_with('-') ? key : "--" + key, piece.substr(colon + 1)});
  }
  return params;
}

std::string ParamsText(const Params& params) {
  std::string text;
  const auto add_comma = [&](const char* comma) {
    const size_t backslashes = text.size() - (text.find_last_not_of('\\') + 1);
    text.append(backslashes, '\\').append(comma);
  };
  for (const Param& param : params) {
    if (!text.empty()) add_comma(",");
    text += param.flag + ":";
    for (const char c : param.value) {
      if (c == ',') {
        add_comma("\\,");
      } else {
        text += c;
      }
    }
  }
  return text;
}

Params OverrideParams(const Params& common, const Params& role) {
  Params merged;
  std::set<std::string> replaced;
  for (const Param& param : common) {
    const auto has_its_flag = [&](const Param& other) { return other.flag == param.flag; };
    if (std::ranges::none_of(role, has_its_flag)) {
      merged.push_back(param);
    } else if (replaced.insert(param.flag).second) {
      std::ranges::copy_if(role, std::back_inserter(merged), has_its_flag);
    }
  }
  std::ranges::copy_if(role, std::back_inserter(merged),
                       [&](const Param& param) { return !replaced.contains(param.flag); });
  return merged;
}

std::vector<std::string> ParamWords(const Params& params) {
  std::vector<std::string> words;
  for (const Param& param : params) words.insert(words.end(), {param.flag, param.value});
  return words;
}

}  // namespace blockmap::launcher
