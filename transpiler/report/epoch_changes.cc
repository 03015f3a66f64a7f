#include "transpiler/report/epoch_changes.h"

#include <algorithm>
#include <iterator>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/abridge.h"
#include "base/text.h"
#include "plan/map_layout.h"
#include "transpiler/report/owner_changes.h"

namespace blockmap {

std::vector<std::string> EpochChanges(const BlockMap& before, const BlockMap& after) {
  absl::flat_hash_map<absl::string_view, const Variable*> unmatched;
  for (const Variable& each : before.variables) unmatched.emplace(each.name, &each);
  std::vector<std::string> ranges;
  int64_t handed_over = 0;
  int64_t copied = 0;
  for (const Variable& variable : after.variables) {
    const auto match = unmatched.extract(variable.name);
    if (!match) continue;
    for (const OwnerChange& change : OwnerChanges(*match.mapped(), variable)) {
      if (change.before->pserver != change.after->pserver) handed_over += change.size_elements;
      if (!change.NewOwners().empty()) copied += change.size_elements;
      ranges.push_back(absl::StrCat(QuoteIfOdd(Abridged(variable.name)), " (",
                                    change.offset_elements, ", ", change.size_elements,
                                    "): pserver ", OwnersText(*change.before), " -> ",
                                    OwnersText(*change.after)));
    }
  }
  std::vector<std::string> lines = {
      ranges.empty() ? "nothing moved"
                     : absl::StrCat("elements with another first owner: ", handed_over,
                                    "; copied to a new owner: ", copied)};
  if (before.pservers.size() != after.pservers.size()) {
    lines.push_back(
        absl::StrCat("pservers: ", before.pservers.size(), " -> ", after.pservers.size()));
  }
  for (size_t j = 0; j < std::min(before.pservers.size(), after.pservers.size()); ++j) {
    if (before.pservers[j] == after.pservers[j]) continue;
    lines.push_back(absl::StrCat("pserver ", j, ": ", OneLine(before.pservers[j]), " -> ",
                                 OneLine(after.pservers[j])));
  }
  std::ranges::move(ranges, std::back_inserter(lines));
  return lines;
}

}  // namespace blockmap
