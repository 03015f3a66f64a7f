// The ids of one pull or push of a table, made distinct and divided among the table's blocks.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "blockmap/block_map.h"

namespace blockmap::client {

using IdList = std::span<const int64_t>;

// It keeps its memory from step to step. An id's slot is its place among the distinct ones.
class SortedIds {
 public:
  static constexpr int64_t kMaxIds = int64_t{1} << 27;

  // The distinct ids that fall in one block.
  struct Part {
    int block = 0;  // An index into the table's blocks.
    int64_t first = 0;
    int64_t count = 0;
  };

  // If `earlier` is of the same table and has the same ids, as the pull before a push has, they
  // are not sorted again.
  absl::Status Sort(const Variable& table, std::span<const IdList> lists,
                    const SortedIds* earlier = nullptr);

  // One for each id of the lists, end to end.
  std::span<const uint32_t> slots() const { return slots_; }
  // Those of one list.
  std::span<const uint32_t> SlotsOf(size_t list) const;
  // The first list that has just these ids, and is not among `taken`.
  std::optional<size_t> FindList(IdList ids, std::span<const size_t> taken = {}) const;

  // Whether each id is a slot of its own, in the order given.
  bool are_in_order() const { return are_in_order_; }
  int64_t distinct_count() const { return std::ssize(rows_); }
  // As the caller has them, by slot.
  void WriteDistinct(int64_t* ids) const;
  const std::vector<Part>& parts() const { return parts_; }
  // Ascending, and counted from the block's first row. For a hashed table, its keys' codes.
  IdList RowsOf(const Part& part) const;

 private:
  struct Entry {
    int64_t id;
    uint32_t first_position;
  };

  // Each of these three ways leaves the distinct ids in `rows_`, and sets `slots_`.
  void KeepOrder();
  void SortByBitmap(int64_t table_rows);
  void SortByHashing(int low_bit, int end_bit);
  // Leaves the distinct ids in `entries_`, and in `slots_` where each id first came.
  void FindDistinct();
  std::span<const Entry> distinct() const { return std::span(entries_).first(rows_.size()); }
  absl::Status SortRows(const Variable& table);
  absl::Status SortKeys(const Variable& table);
  void DivideAmongBlocks(const Variable& table);

  bool is_hashed_ = false;
  bool are_in_order_ = false;
  std::vector<int64_t> ids_;  // For a hashed table, codes.
  std::vector<size_t> list_starts_;
  std::vector<uint32_t> slots_;
  std::vector<int64_t> rows_;
  std::vector<Part> parts_;
  std::vector<int64_t> first_rows_;  // Of the parts' blocks.

  // Kept only for their memory.
  std::vector<Entry> entries_;
  std::vector<Entry> spare_;
  std::vector<uint32_t> buckets_;
  std::vector<uint64_t> bitmap_;
};

}  // namespace blockmap::client
