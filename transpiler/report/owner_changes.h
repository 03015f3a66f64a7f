// Where the owners of one variable differ between two maps.
#pragma once

#include <cstdint>
#include <vector>

#include "blockmap/block_map.h"

namespace blockmap {

struct OwnerChange {
  int64_t offset_elements = 0;
  int64_t size_elements = 0;
  const Block* before = nullptr;  // A block of each map that has the range's owners.
  const Block* after = nullptr;

  // The owners that did not hold the range before, and so need a copy of it.
  std::vector<int> NewOwners() const;
};

std::vector<const Block*> BlocksByOffset(const Variable& variable);

// In order of offset. Neighbours that change in the same way are one. The result points into both
// variables, whose blocks may leave gaps or overlap.
std::vector<OwnerChange> OwnerChanges(const Variable& before, const Variable& after);

}  // namespace blockmap
