#include <algorithm>
#include <utility>

#include "transpiler/planning/placement.h"

namespace blockmap {

Placement PlaceRoundRobin(const std::vector<Placeable>& variables, int pservers,
                          int64_t min_block_elements) {
  Placement placement;
  int next = 0;
  const auto deal = [&] { return std::exchange(next, (next + 1) % pservers); };
  for (int index = 0; index < std::ssize(variables); ++index) {
    const Placeable& variable = variables[index];
    std::vector<Cut> cuts;
    if (variable.whole) {
      const bool leads = variable.group == index;
      cuts.push_back({variable.rows, leads ? deal() : placement.cuts[variable.group][0].pserver});
    } else {
      const int64_t count = std::clamp<int64_t>(
          variable.elements() / (variable.is_hashed ? 1 : min_block_elements), 1, pservers);
      const int64_t rows = DivideUp(DivideUp(variable.elements(), count), variable.row_elements);
      for (int64_t left = variable.rows; left > 0; left -= rows) {
        cuts.push_back({std::min(rows, left), deal()});
      }
    }
    placement.cuts.push_back(std::move(cuts));
  }
  const std::vector<bool> all(variables.size(), true);
  placement.lower_bound_elements = LowerBound(variables, all, pservers, min_block_elements);
  return placement;
}

}  // namespace blockmap
