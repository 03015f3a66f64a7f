// Pserver 0's record of which other pservers have received each async trainer's step.
#pragma once

#include <cstdint>
#include <vector>

#include "blockmap/block_map.h"

namespace blockmap::server {

class PreparedSteps {
 public:
  explicit PreparedSteps(const BlockMap& map);

  // Whether a pserver gets steps, and is not pserver 0.
  bool takes_part(int pserver) const { return takes_part_[pserver]; }
  void Add(int pserver, int rank, int64_t step) { steps_[rank][pserver] = step; }
  void Withdraw(int pserver, int rank) { steps_[rank][pserver] = 0; }
  bool AllHave(int rank, int64_t step) const;

 private:
  std::vector<bool> takes_part_;
  std::vector<std::vector<int64_t>> steps_;  // By rank and pserver. Steps count from 1.
};

}  // namespace blockmap::server
