#include "runtime/update/row_union.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/algorithm/container.h"

namespace blockmap::update {
namespace {

// The nanoseconds that one level of merging takes for a row.
constexpr int64_t kMergeCost = 3;

// Returns the end of what it wrote. The loop has no branch, since random ids would mispredict it.
int64_t* MergePair(std::span<const int64_t> left, std::span<const int64_t> right, int64_t* out) {
  size_t i = 0;
  size_t j = 0;
  while (i < left.size() && j < right.size()) {
    const int64_t a = left[i];
    const int64_t b = right[j];
    *out++ = std::min(a, b);
    i += static_cast<size_t>(a <= b);
    j += static_cast<size_t>(b <= a);
  }
  return absl::c_copy(right.subspan(j), absl::c_copy(left.subspan(i), out));
}

}  // namespace

void RowUnion::Find(std::span<const kernels::Source> sources, kernels::ThreadPool& pool,
                    std::vector<int64_t>& rows) {
  int64_t total = 0;
  for (const kernels::Source& source : sources) total += source.row_count;
  if (std::ssize(merged_) < total) {
    merged_.resize(total + total / 4);
    spare_.resize(merged_.size());
  }
  const auto levels = static_cast<int64_t>(std::bit_width(sources.size() - 1));
  const int64_t cost = total * levels * kMergeCost;
  const int threads = pool.ThreadsFor(cost);
  // Several partitions for each thread make up for their uneven sizes.
  const int64_t count = threads == 1 ? 1 : 4 * threads;
  Split(sources, count);
  pool.ParallelFor(count, cost, [&](int64_t index, int /*thread*/) { Merge(partitions_[index]); });

  const std::span<const Partition> partitions = std::span(partitions_).first(count);
  size_t size = 0;
  for (const Partition& partition : partitions) size += partition.lists.front().size();
  rows.clear();
  if (rows.capacity() < size) rows.reserve(size * 5 / 4);
  for (const Partition& partition : partitions) {
    rows.insert(rows.end(), partition.lists.front().begin(), partition.lists.front().end());
  }
}

// The ranges divide the longest source evenly.
void RowUnion::Split(std::span<const kernels::Source> sources, int64_t partitions) {
  if (std::ssize(partitions_) < partitions) partitions_.resize(partitions);
  const kernels::Source& longest =
      *std::ranges::max_element(sources, {}, &kernels::Source::row_count);
  const auto start_of = [&](int64_t partition, const kernels::Source& source) -> int64_t {
    if (partition == 0) return 0;
    if (partition == partitions) return source.row_count;
    return kernels::CountBelow(source, longest.rows[longest.row_count * partition / partitions]);
  };
  size_t offset = 0;
  for (int64_t index = 0; index < partitions; ++index) {
    Partition& partition = partitions_[index];
    partition.offset = offset;
    partition.lists.clear();
    for (const kernels::Source& source : sources) {
      partition.lists.emplace_back(source.rows + start_of(index, source),
                                   source.rows + start_of(index + 1, source));
      offset += partition.lists.back().size();
    }
  }
}

// Lists are merged in pairs, so that the work is the rows times the logarithm of the trainers.
void RowUnion::Merge(Partition& partition) {
  std::vector<Rows>& lists = partition.lists;
  int64_t* buffer = merged_.data() + partition.offset;
  int64_t* other_buffer = spare_.data() + partition.offset;
  while (lists.size() > 1) {
    if (lists.size() % 2 != 0) lists.emplace_back();
    int64_t* out = buffer;
    for (size_t pair = 0; pair < lists.size() / 2; ++pair) {
      int64_t* const first = out;
      out = MergePair(lists[2 * pair], lists[2 * pair + 1], out);
      lists[pair] = {first, out};
    }
    lists.resize(lists.size() / 2);
    std::swap(buffer, other_buffer);
  }
}

}  // namespace blockmap::update
