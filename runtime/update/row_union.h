// Finds the rows that any of the trainers has sent.
#pragma once

#include <span>
#include <vector>

#include "runtime/kernels/kernel.h"
#include "runtime/kernels/thread_pool.h"

namespace blockmap::update {

// It keeps its buffers, so that a steady step allocates nothing.
class RowUnion {
 public:
  // Sets `rows` to the rows of all `sources`, ascending and each once. There must be a source.
  void Find(std::span<const kernels::Source> sources, kernels::ThreadPool& pool,
            std::vector<int64_t>& rows);

 private:
  using Rows = std::span<const int64_t>;

  // The sources' rows within one range of row numbers. Each partition is merged by itself.
  struct Partition {
    std::vector<Rows> lists;  // One for each source at first, and only their union at the end.
    size_t offset = 0;        // Where its part of each buffer begins.
  };

  void Split(std::span<const kernels::Source> sources, int64_t partitions);
  void Merge(Partition& partition);

  std::vector<Partition> partitions_;
  std::vector<int64_t> merged_;
  std::vector<int64_t> spare_;
};

}  // namespace blockmap::update
