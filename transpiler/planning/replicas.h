// Gives cuts that have their first owners their other owners.
#pragma once

#include <vector>

#include "transpiler/planning/placement.h"

namespace blockmap {

struct Replication {
  const std::vector<Placeable>& variables;
  int replicas;            // The owners of each cut. At most the count of pservers.
  std::vector<int> hosts;  // The number of each pserver's host, from 0 and without gaps.
  int64_t min_block_elements;
  bool may_cut;
  // By variable, where its rows were, as Inheritance::copies has it. Null for a fresh layout.
  const std::vector<std::vector<Cut>>* previous;
};

// In order of importance: a cut's owners are on as many hosts as can be, rows stay on pservers that
// had them, pservers hold as many elements each, and one pserver's replicas lie on many others.
// Cuts may be divided for the last three, but no row changes its first owner.
void PlaceReplicas(const Replication& task, Placement& placement);

}  // namespace blockmap
