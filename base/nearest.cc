#include "base/nearest.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"

namespace blockmap {
namespace {

constexpr size_t kMaxComparedBytes = 128;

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

// Two neighbours that are swapped count as one edit.
size_t EditDistance(absl::string_view a, absl::string_view b) {
  std::vector<size_t> two_above(b.size() + 1);
  std::vector<size_t> above(b.size() + 1);
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    two_above.swap(above);
    above.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replaced = above[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1);
      row[j] = std::min({replaced, above[j] + 1, row[j - 1] + 1});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], two_above[j - 2] + 1);
      }
    }
  }
  return row.back();
}

bool HasWordsMore(absl::string_view longer, absl::string_view shorter) {
  if (longer.size() <= shorter.size()) return false;
  return (absl::StartsWith(longer, shorter) && !absl::ascii_isalnum(longer[shorter.size()])) ||
         (absl::EndsWith(longer, shorter) &&
          !absl::ascii_isalnum(longer[longer.size() - shorter.size() - 1]));
}

bool IsNear(absl::string_view typed, absl::string_view known) {
  if (HasWordsMore(typed, known) || HasWordsMore(known, typed)) return true;
  const size_t longest = std::max(typed.size(), known.size());
  return longest <= kMaxComparedBytes && EditDistance(typed, known) <= (longest + 1) / 4;
}

}  // namespace

absl::string_view Nearest(absl::string_view name, std::span<const absl::string_view> known) {
  // Paddle has both words for one role.
  const std::string typed =
      absl::StrReplaceAll(absl::AsciiStrToLower(name), {{"worker", "trainer"}});
  const LetterPairs meant = PairsOf(typed);
  absl::string_view nearest;
  double best = -1;
  for (const absl::string_view each : known) {
    const double score = Resemblance(meant, PairsOf(each));
    if (score <= best || !IsNear(typed, absl::AsciiStrToLower(each))) continue;
    best = score;
    nearest = each;
  }
  return nearest;
}

}  // namespace blockmap
