// Works on a variable's cuts.
#pragma once

#include <algorithm>
#include <vector>

#include "transpiler/planning/placement.h"

namespace blockmap {

// The owner of rows that have none yet.
inline constexpr int kNobody = -1;

// Keeps neighbours' owners different, and leaves out an empty cut.
inline void AppendCut(std::vector<Cut>& cuts, const Cut& cut) {
  if (cut.rows == 0) return;
  if (cuts.empty() || cuts.back().pserver != cut.pserver || cuts.back().replicas != cut.replicas) {
    cuts.push_back({0, cut.pserver, cut.replicas});
  }
  cuts.back().rows += cut.rows;
}

// Calls visit(rows, cut of a, cut of b) along two tilings of the same rows.
template <typename Visit>
void ForEachPairOfCuts(const std::vector<Cut>& a, const std::vector<Cut>& b, const Visit& visit) {
  auto other = b.begin();
  int64_t used = 0;  // Of `other`.
  for (const Cut& cut : a) {
    for (int64_t left = cut.rows; left > 0;) {
      const int64_t rows = std::min(left, other->rows - used);
      visit(rows, cut, *other);
      left -= rows;
      used += rows;
      if (used < other->rows) continue;
      ++other;
      used = 0;
    }
  }
}

// The same, with the first owner of each cut.
template <typename Visit>
void ForEachOverlap(const std::vector<Cut>& a, const std::vector<Cut>& b, const Visit& visit) {
  ForEachPairOfCuts(a, b, [&](int64_t rows, const Cut& of_a, const Cut& of_b) {
    visit(rows, of_a.pserver, of_b.pserver);
  });
}

}  // namespace blockmap
