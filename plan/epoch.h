// The block map of a running job, which changes from one epoch to the next.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "blockmap/block_map.h"

namespace blockmap {

// When and why an epoch came into force. The plan that a job starts with is epoch 1.
struct EpochNote {
  int64_t number = 0;
  int64_t step = 0;    // The steps that were done before it.
  std::string reason;  // "pserver 1 was lost"

  bool operator==(const EpochNote&) const = default;
};

// In both functions `is_present` has an entry for each of the map's pservers.

// The map less the absent pservers, which keep their indexes and endpoints and need no memory.
// Each block and replicated variable passes to its first present owner. One that has none keeps
// its `pserver`.
BlockMap MapInForce(const BlockMap& map, const std::vector<bool>& is_present);

// The first block that has no present owner, or null.
const Block* FindLostBlock(const BlockMap& map, const std::vector<bool>& is_present);

}  // namespace blockmap
