// The block map for people to read.
#pragma once

#include <string>

#include "blockmap/block_map.h"

namespace blockmap {

// block_map.txt. Begins "Block map ".
std::string BlockMapTable(const BlockMap& map);

// The blocks of one variable.
std::string VariableTable(const Variable& variable);

}  // namespace blockmap
