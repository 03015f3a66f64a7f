// What follows from a block map, for the people and programs that read one. All of it is defined
// for maps with gaps, overlaps and empty variables too.
#pragma once

#include <cstdint>
#include <vector>

#include "blockmap/block_map.h"

namespace blockmap {

// The rows from `first` on that a range of elements touches.
struct Rows {
  int64_t first = 0;
  int64_t count = 0;
};
Rows RowsOf(const Variable& variable, int64_t offset_elements, int64_t size_elements);
inline Rows RowsOf(const Variable& variable, const Block& block) {
  return RowsOf(variable, block.offset_elements, block.size_elements);
}

// A figure of traffic that would pass this stays there.
inline constexpr int64_t kMaxTrafficBytes = int64_t{1} << 61;
// So does a figure of memory.
inline constexpr int64_t kMaxMemoryBytes = int64_t{1} << 62;

// The first four figures are of the blocks of which a pserver is the first owner.
struct Load {
  int64_t blocks = 0;
  int64_t elements = 0;
  int64_t bytes = 0;  // Of the parameters alone.
  int64_t traffic_bytes = 0;
  int64_t replica_blocks = 0;
  int64_t replica_elements = 0;

  bool is_idle() const { return blocks == 0 && replica_blocks == 0; }
};

struct Balance {
  std::vector<Load> pservers;
  Load total;             // Without replicas.
  std::vector<int> idle;  // The pservers that own no block.
  int fullest = 0;
  // The fullest pserver's elements over the mean, and the least that any layout could reach.
  double imbalance = 1;
  double lower_bound = 1;
  // The same for the busiest pserver's traffic, in a map that was made with a profile.
  bool has_traffic = false;
  double traffic_imbalance = 1;
  double traffic_lower_bound = 1;
};
Balance BalanceOf(const BlockMap& map);

}  // namespace blockmap
