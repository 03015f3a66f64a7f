#include "launcher/process/shell.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/text.h"

namespace blockmap::launcher {

std::string ShellWord(absl::string_view word) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("_-+./:,=@%", c);
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return std::string(word);
  if (std::ranges::any_of(word, absl::ascii_iscntrl) || !IsUtf8(word)) {
    return absl::StrCat("$'", absl::CEscape(word), "'");
  }
  return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", R"('\'')"}}), "'");
}

std::string ShellLine(const std::vector<std::string>& words) {
  return absl::StrJoin(
      words, " ", [](std::string* line, const std::string& word) { *line += ShellWord(word); });
}

std::vector<std::string> ShellCommand(absl::string_view text,
                                      const std::vector<std::string>& arguments) {
  if (arguments.empty()) return {"/bin/sh", "-c", std::string(text)};
  std::vector<std::string> words = {
      "/bin/sh", "-c", absl::StrCat(absl::StripTrailingAsciiWhitespace(text), R"( "$@")"), "sh"};
  words.insert(words.end(), arguments.begin(), arguments.end());
  return words;
}

}  // namespace blockmap::launcher
