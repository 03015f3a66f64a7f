#include "transpiler/base/nearest.h"

#include <algorithm>
#include <set>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace blockmap {
namespace {

std::set<std::string> LetterPairs(absl::string_view name) {
  const std::string padded = absl::StrCat(" ", absl::AsciiStrToLower(name), " ");
  std::set<std::string> pairs;
  for (size_t at = 0; at + 1 < padded.size(); ++at) pairs.insert(padded.substr(at, 2));
  return pairs;
}

// Unlike a count of edits, this also finds a name that has lost or gained a whole word.
double Resemblance(absl::string_view a, absl::string_view b) {
  const std::set<std::string> ours = LetterPairs(a);
  const std::set<std::string> theirs = LetterPairs(b);
  const auto shared =
      std::ranges::count_if(ours, [&](auto& pair) { return theirs.contains(pair); });
  return static_cast<double>(shared) / static_cast<double>(ours.size() + theirs.size());
}

}  // namespace

absl::string_view Nearest(absl::string_view name, std::span<const absl::string_view> known) {
  // Paddle has both words for one role.
  const std::string meant = absl::StrReplaceAll(name, {{"worker", "trainer"}});
  return std::ranges::max(known, {},
                          [&](absl::string_view each) { return Resemblance(meant, each); });
}

}  // namespace blockmap
