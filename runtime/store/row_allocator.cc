#include "runtime/store/row_allocator.h"

#include <algorithm>

namespace blockmap::update {

int64_t RowAllocator::CapacityFor(int64_t count) const {
  return end_ + std::max<int64_t>(0, allocated_ + count - std::ssize(free_rows_));
}

void RowAllocator::Allocate(std::span<int32_t> rows) {
  const int64_t free_count = std::ssize(free_rows_);
  int64_t next = allocated_.fetch_add(std::ssize(rows), std::memory_order_relaxed);
  for (int32_t& row : rows) {
    row = next < free_count ? free_rows_[free_count - 1 - next]
                            : static_cast<int32_t>(end_ + next - free_count);
    ++next;
  }
}

int32_t RowAllocator::Allocate() {
  int32_t row = 0;
  Allocate({&row, 1});
  return row;
}

void RowAllocator::Free(std::span<const int32_t> rows) {
  end_ = CapacityFor(0);
  free_rows_.resize(std::max<int64_t>(0, std::ssize(free_rows_) - allocated_.exchange(0)));
  free_rows_.insert(free_rows_.end(), rows.begin(), rows.end());
}

void RowAllocator::Clear() {
  free_rows_.clear();
  end_ = 0;
  allocated_ = 0;
}

}  // namespace blockmap::update
