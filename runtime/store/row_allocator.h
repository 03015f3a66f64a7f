// Hands out the row numbers of a hashed block, and uses freed ones again first.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

namespace blockmap::update {

// Several threads may call Allocate at once, but not while any other method runs. Which row a key
// gets then depends on timing, so no result may depend on row numbers.
class RowAllocator {
 public:
  static constexpr int64_t kMaxRows = std::numeric_limits<int32_t>::max() - 1;

  // How many rows the columns need before `count` more can be allocated.
  int64_t CapacityFor(int64_t count) const;

  // Fills `rows` with unused row numbers.
  void Allocate(std::span<int32_t> rows);
  int32_t Allocate();
  void Free(std::span<const int32_t> rows);
  void Clear();

 private:
  // Allocate changes only `allocated_`, and so needs no lock. It counts down the free list and then
  // up from `end_`. Free brings those two up to date.
  std::vector<int32_t> free_rows_;
  int64_t end_ = 0;
  std::atomic<int64_t> allocated_ = 0;
};

}  // namespace blockmap::update
