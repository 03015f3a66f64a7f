#pragma once

#include <vector>

#include "blockmap/block_map.h"
#include "plan/program/program.h"

namespace blockmap {

// A trainer's push or pull of `variable`, with its attributes and no slots yet.
inline Op TransferOp(const char* type, const Variable& variable) {
  std::vector<int64_t> blocks;
  std::vector<int32_t> pservers;
  for (const Block& block : variable.blocks) {
    blocks.push_back(block.id);
    pservers.push_back(block.pserver);
  }
  return {.type = type,
          .attrs = {StringAttr("variable", variable.name), LongsAttr("blocks", blocks),
                    IntsAttr("pservers", pservers)}};
}

// What NameMaker::Derived is asked for, to name a compact table and the ids of its rows.
inline constexpr const char* kCompactTable = "rows";
inline constexpr const char* kCompactTableIds = "row_ids";

}  // namespace blockmap
