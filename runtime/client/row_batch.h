// The ids of one pull or push of a table, made distinct and divided among the table's blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "blockmap/block_map.h"

namespace blockmap::client {

// It keeps its memory from step to step. The caller's rows, one for each id, are gone through in
// order, and only the distinct ones, which are fewer and stay in cache, at random.
class RowBatch {
 public:
  static constexpr int64_t kMaxIds = int64_t{1} << 27;

  // The distinct ids that fall in one block.
  struct Part {
    int block = 0;  // An index into the table's blocks.
    int64_t first = 0;
    int64_t count = 0;
  };

  // `value_bytes` is the size of the caller's rows. If `earlier` is of the same table and has the
  // same ids, as the pull before a push has, they are not sorted again.
  absl::Status Sort(const Variable& table, std::span<const int64_t> ids, size_t value_bytes,
                    const RowBatch* earlier = nullptr);
  const std::vector<Part>& parts() const { return parts_; }
  int64_t distinct_count() const { return std::ssize(rows_); }
  // Ascending, and counted from the block's first row. For a hashed table, its keys' codes.
  std::span<const int64_t> RowsOf(const Part& part) const;

  // Comes before the rest. The distinct rows go to `shared` if they fit, and else to its own
  // memory.
  void KeepValuesIn(std::span<std::byte> shared);
  bool is_shared() const { return is_shared_; }
  std::span<std::byte> ValuesOf(const Part& part) const;
  // For a pull, once every part has its values: copies them to each place that asked for them.
  void Scatter(std::byte* rows) const;
  // For a push: adds up the rows of each id in the order given, which no layout changes.
  void Merge(const std::byte* rows) const;

 private:
  struct Entry {
    int64_t id;
    uint32_t first_position;
  };

  // These two leave the distinct ids in `entries_`. For each id, `slots_` holds where it first came
  // after the one, and its place in sorted order after the other.
  void FindDistinct();
  // Sorting goes by the bits from `low_bit` to below `end_bit`, and ties by comparing.
  void SortDistinct(int low_bit, int end_bit);
  absl::Status SortRows(const Variable& table);
  absl::Status SortKeys(const Variable& table);
  std::span<const Entry> distinct() const { return std::span(entries_).first(rows_.size()); }
  void DivideAmongBlocks(const Variable& table);

  int64_t row_bytes_ = 0;
  bool is_double_ = false;
  std::vector<int64_t> ids_;
  std::vector<uint32_t> slots_;  // For each id.
  std::vector<int64_t> rows_;
  std::vector<Part> parts_;
  std::span<std::byte> values_;
  bool is_shared_ = false;
  std::vector<std::byte> own_values_;

  // Kept only for their memory.
  std::vector<Entry> entries_;
  std::vector<Entry> spare_;
  std::vector<uint32_t> buckets_;
};

}  // namespace blockmap::client
