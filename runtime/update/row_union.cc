#include "runtime/update/row_union.h"

#include <algorithm>
#include <utility>

namespace blockmap::update {
namespace {

// Without branches, which random ids would make unpredictable. Returns the end of what it wrote.
int64_t* Merge(std::span<const int64_t> left, std::span<const int64_t> right, int64_t* out) {
  size_t i = 0;
  size_t j = 0;
  while (i < left.size() && j < right.size()) {
    const int64_t a = left[i];
    const int64_t b = right[j];
    *out++ = std::min(a, b);
    i += static_cast<size_t>(a <= b);
    j += static_cast<size_t>(b <= a);
  }
  return std::ranges::copy(right.subspan(j), std::ranges::copy(left.subspan(i), out).out).out;
}

}  // namespace

// In pairs, so that the work is the rows times the logarithm of the trainers.
void RowUnion::Find(std::span<const kernels::Source> sources, std::vector<int64_t>& rows) {
  size_t total = 0;
  lists_.clear();
  for (const kernels::Source& source : sources) {
    total += lists_.emplace_back(source.rows, source.row_count).size();
  }
  if (merged_.size() < total) {
    merged_.resize(total + total / 4);
    spare_.resize(merged_.size());
  }
  while (lists_.size() > 1) {
    merged_.swap(spare_);
    if (lists_.size() % 2 != 0) lists_.emplace_back();
    int64_t* out = merged_.data();
    for (size_t pair = 0; pair < lists_.size() / 2; ++pair) {
      int64_t* const first = std::exchange(out, Merge(lists_[2 * pair], lists_[2 * pair + 1], out));
      lists_[pair] = {first, out};
    }
    lists_.resize(lists_.size() / 2);
  }
  if (rows.capacity() < lists_[0].size()) rows.reserve(lists_[0].size() * 5 / 4);
  rows.assign(lists_[0].begin(), lists_[0].end());
}

}  // namespace blockmap::update
