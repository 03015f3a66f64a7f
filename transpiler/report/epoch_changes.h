#pragma once

#include <string>
#include <vector>

#include "blockmap/block_map.h"

namespace blockmap {

// What changed from the logged map of one epoch to that of the next, a line each. The sums come
// first, since a long list is cut short.
std::vector<std::string> EpochChanges(const BlockMap& before, const BlockMap& after);

}  // namespace blockmap
