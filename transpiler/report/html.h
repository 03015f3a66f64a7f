#pragma once

#include <string>

#include "blockmap/block_map.h"

namespace blockmap {

// One page that draws the map and loads nothing else. A map from a log, whose variables have no
// type, is drawn in elements instead of bytes.
std::string BlockMapHtml(BlockMap map);

}  // namespace blockmap
