// Cuts variables into runs of rows and gives each an owner. It knows sizes, not programs.
#pragma once

#include <cstdint>
#include <vector>

#include "blockmap/block_map.h"

namespace blockmap {

// A variable, as placement sees it.
struct Placeable {
  int64_t rows = 1;
  int64_t row_elements = 1;
  bool whole = false;
  int group = 0;  // Of a whole variable: the index of the first variable that it must stay with.
  bool is_table = false;  // Its traffic is by rows, so it is spread by itself.
  bool one_block_per_pserver = false;
  bool is_hashed = false;  // Its rows are virtual shards: none is hotter, and one makes a block.

  int64_t elements() const { return rows * row_elements; }
  // The fewest rows that make a block of `min_block_elements`, or all of them.
  int64_t FewestRows(int64_t min_block_elements) const;
};

struct Cut {
  int64_t rows;
  int pserver;
  std::vector<int> replicas;  // None until PlaceReplicas has run.

  bool operator==(const Cut&) const = default;
};

struct Placement {
  std::vector<std::vector<Cut>> cuts;  // By variable, in order of rows. Neighbours' owners differ.
  int64_t lower_bound_elements = 0;
};

Placement PlaceBalanced(const std::vector<Placeable>& variables, int pservers,
                        int64_t min_block_elements);

// The cuts and owners that Fluid's DistributeTranspiler gives, except that whole variables stay so.
Placement PlaceRoundRobin(const std::vector<Placeable>& variables, int pservers,
                          int64_t min_block_elements);

// However the variables are cut into blocks of `min_block_elements`, some pserver holds this many.
// Only those that `counted` marks count.
int64_t LowerBound(const std::vector<Placeable>& variables, const std::vector<bool>& counted,
                   int pservers, int64_t min_block_elements);

inline int64_t DivideUp(int64_t amount, int64_t parts) {
  return amount / parts + (amount % parts != 0 ? 1 : 0);
}

}  // namespace blockmap
