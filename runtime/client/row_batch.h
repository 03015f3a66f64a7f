// The rows of one pull or push of a table: one for each distinct id.
#pragma once

#include <cstddef>

#include "runtime/client/sorted_ids.h"
#include "runtime/tensors/half.h"
#include "runtime/wire/frame.h"

namespace blockmap::client {

// It keeps its memory from step to step. The caller's rows, one for each id, are gone through in
// order, and only the distinct ones, which are fewer and stay in cache, at random.
class RowBatch {
 public:
  using Part = SortedIds::Part;

  // With `is_exact`, the rows travel in the table's own type whatever the plan says.
  absl::Status Sort(const Variable& table, std::span<const IdList> lists, bool is_exact = false,
                    const RowBatch* earlier = nullptr);
  const SortedIds& ids() const { return ids_; }
  int64_t row_bytes() const { return row_bytes_; }
  bool is_double() const { return is_double_; }
  wire::Precision precision() const;

  // Comes before the rest. The rows travel from or to `shared` if they fit, and else its own
  // memory.
  void KeepValuesIn(std::span<std::byte> shared);
  bool is_shared() const { return is_shared_; }
  // As they travel.
  std::span<std::byte> ValuesOf(const Part& part) const;

  // For a pull, once every part has come.
  void Unpack();
  // Afterwards: a row for each slot, in the table's own type.
  const std::byte* rows() const { return rows_.data(); }
  void Scatter(std::span<const uint32_t> slots, std::byte* rows) const;
  // Moves them out of the shared memory, which another pull needs.
  void KeepOwnCopy();
  // Those who have yet to read the rows, or may want to.
  int readers = 0;

  // For a push: adds up the rows of each id in the order given, which no layout changes.
  void Merge(const std::byte* rows);

 private:
  int64_t travelling_row_bytes() const { return half_ ? row_bytes_ / 2 : row_bytes_; }

  SortedIds ids_;
  int64_t row_bytes_ = 0;
  bool is_double_ = false;
  std::optional<HalfType> half_;
  std::span<std::byte> values_;
  std::span<std::byte> rows_;  // The same, unless they travel in 16 bits.
  bool is_shared_ = false;
  std::vector<std::byte> own_values_;
  std::vector<std::byte> own_rows_;
};

// Whether the caller's rows have the size that so many ids need.
absl::Status CheckRowBytes(const Variable& table, size_t ids, size_t bytes);

}  // namespace blockmap::client
