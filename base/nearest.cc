#include "base/nearest.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"

namespace blockmap {
namespace {

using LetterPairs = absl::flat_hash_set<std::pair<char, char>>;

LetterPairs PairsOf(absl::string_view name) {
  LetterPairs pairs;
  char previous = ' ';
  for (const char letter : name) {
    pairs.emplace(previous, absl::ascii_tolower(letter));
    previous = absl::ascii_tolower(letter);
  }
  pairs.emplace(previous, ' ');
  return pairs;
}

// Unlike a count of edits, this also finds a name that has lost or gained a whole word. It takes as
// long as `theirs` is.
double Resemblance(const LetterPairs& ours, const LetterPairs& theirs) {
  const auto shared = std::ranges::count_if(theirs, [&](auto pair) { return ours.contains(pair); });
  return static_cast<double>(shared) / static_cast<double>(ours.size() + theirs.size());
}

}  // namespace

absl::string_view Nearest(absl::string_view name, std::span<const absl::string_view> known) {
  // Paddle has both words for one role.
  const LetterPairs meant = PairsOf(absl::StrReplaceAll(name, {{"worker", "trainer"}}));
  std::vector<double> scores;
  scores.reserve(known.size());
  for (const absl::string_view each : known) scores.push_back(Resemblance(meant, PairsOf(each)));
  return known[std::ranges::max_element(scores) - scores.begin()];
}

}  // namespace blockmap
