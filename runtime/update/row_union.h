// The rows that any of the trainers has sent.
#pragma once

#include <span>
#include <vector>

#include "runtime/kernels/kernel.h"

namespace blockmap::update {

// It keeps its memory from step to step.
class RowUnion {
 public:
  // `rows` becomes ascending, with each row once.
  void Find(std::span<const kernels::Source> sources, std::vector<int64_t>& rows);

 private:
  std::vector<std::span<const int64_t>> lists_;
  std::vector<int64_t> merged_;
  std::vector<int64_t> spare_;
};

}  // namespace blockmap::update
