// The ids of one pull or push of a table, made distinct and divided among the table's blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "blockmap/block_map.h"

namespace blockmap::client {

// It keeps its memory from step to step.
class RowBatch {
 public:
  // The distinct ids that fall in one block.
  struct Part {
    int block = 0;  // An index into the table's blocks.
    int64_t first = 0;
    int64_t count = 0;
    int64_t payload_word = 0;
  };

  // `value_bytes` is the size of the caller's rows, which must be one for each id.
  absl::Status Sort(const Variable& table, std::span<const int64_t> ids, size_t value_bytes);
  const std::vector<Part>& parts() const { return parts_; }
  int64_t row_bytes() const { return row_bytes_; }
  // Ascending, and counted from the block's first row.
  std::span<const int64_t> RowsOf(const Part& part) const;

  // For a pull: copies a part's rows to every place at which their ids were asked for.
  void Scatter(const Part& part, const std::byte* rows, std::byte* out) const;

  // For a push: adds up the rows of each id in the order given, which no layout changes.
  void Merge(const std::byte* rows);
  // After Merge: the part's rows, and then their values.
  std::span<const std::byte> PayloadOf(const Part& part) const;

 private:
  struct Entry {
    int64_t id;
    int64_t position;
  };

  void SortEntries(int64_t largest_id);
  template <typename T>
  void MergeAs(const std::byte* rows);

  int64_t row_bytes_ = 0;
  bool is_double_ = false;
  std::vector<Entry> entries_;
  std::vector<Entry> spare_;
  std::vector<int64_t> rows_;
  std::vector<int64_t> starts_;  // Of each distinct id's entries, and then their end.
  std::vector<Part> parts_;
  std::vector<int64_t> payloads_;
};

}  // namespace blockmap::client
