#pragma once

#include "blockmap/block_map.h"

namespace blockmap {

// For pservers that only serve: cuts the map's variables over its pservers, so that each has at
// most one block of any, and sets its fingerprints.
void LayOutForReading(BlockMap& map);

}  // namespace blockmap
