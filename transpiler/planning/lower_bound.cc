#include <algorithm>
#include <functional>

#include "transpiler/planning/placement.h"

namespace blockmap {

int64_t Placeable::FewestRows(int64_t min_block_elements) const {
  return is_hashed ? 1 : std::min(rows, DivideUp(min_block_elements, row_elements));
}

int64_t LowerBound(const std::vector<Placeable>& variables, const std::vector<bool>& counted,
                   int pservers, int64_t min_block_elements) {
  // Pieces that no cut divides, as (elements, how many).
  std::vector<std::pair<int64_t, int64_t>> pieces;
  std::vector<int64_t> group_elements(variables.size(), 0);
  int64_t total = 0;
  for (size_t index = 0; index < variables.size(); ++index) {
    const Placeable& variable = variables[index];
    if (!counted[index]) continue;
    total += variable.elements();
    if (variable.whole) {
      group_elements[variable.group] += variable.elements();
    } else if (!variable.is_hashed && variable.elements() / 2 < min_block_elements) {
      pieces.emplace_back(variable.elements(), 1);
    } else {
      const int64_t first_rows = variable.FewestRows(min_block_elements);
      pieces.emplace_back(first_rows * variable.row_elements, 1);
      pieces.emplace_back(variable.row_elements, variable.rows - first_rows);
    }
  }
  for (const int64_t elements : group_elements) {
    if (elements > 0) pieces.emplace_back(elements, 1);
  }
  // Of the n largest pieces some pserver holds n / pservers, each at least as large as the last.
  std::ranges::sort(pieces, std::greater());
  int64_t bound = DivideUp(total, pservers);
  int64_t largest = 0;
  for (const auto& [elements, count] : pieces) {
    largest += count;
    bound = std::max(bound, DivideUp(largest, pservers) * elements);
  }
  return bound;
}

}  // namespace blockmap
