#pragma once

#include <string>

#include "blockmap/block_map.h"

namespace blockmap {

// What `blockmap diff` prints: settings and endpoints that changed, variables added, removed or
// reshaped, ranges that changed owner, and their bytes. Owners are compared by index. Takes linear
// time if blocks are in order of offset, as they are in every plan.
std::string DiffText(const BlockMap& before, const BlockMap& after);

}  // namespace blockmap
