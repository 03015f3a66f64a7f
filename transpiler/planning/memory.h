// Estimates what a pserver needs in memory: parameters, state and buffers.
#pragma once

#include <vector>

#include "plan/figures.h"
#include "transpiler/analysis/slicing.h"
#include "transpiler/planning/placement.h"

namespace blockmap {

class MemoryModel {
 public:
  // Counts the persistables, a dense gradient for each trainer, and the temporaries that outlive a
  // stage. Rows in flight depend on the batch and are left out.
  MemoryModel(const BlockMap& map, const SlicedProgram& update, const std::vector<int>& stages);

  std::vector<int64_t> PserverBytes(const Placement& placement, int pservers) const;
  int64_t TotalBytes() const;  // Of all replicas.

 private:
  struct Cost {
    int64_t rows = 0;
    int64_t bytes_a_row = 0;
    int64_t bytes_an_owner = 0;
  };
  std::vector<Cost> costs_;  // By variable.
  int replicas_;
  int64_t replicated_bytes_ = 0;
};

}  // namespace blockmap
