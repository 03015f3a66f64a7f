// One variable at one step, for reading. Later steps share its rows, and add a layer of changes.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "runtime/checkpoint/export_notes.h"
#include "runtime/checkpoint/row_set.h"
#include "runtime/reading/row_array.h"
#include "runtime/reading/row_layer.h"
#include "runtime/reading/rows_mutex.h"

namespace blockmap::reading {

// Any number of threads may call the const methods at once, Fold among them.
class Variable {
 public:
  using Description = checkpoint::ExportedTable;
  struct Counters {
    std::atomic<int64_t> lookups = 0;
    std::atomic<int64_t> hits = 0;
  };

  Variable(std::string name, Description description, RowArray rows);
  // The same rows, for a later step. It may describe unseen keys and rounding in another way.
  Variable Next(Description description) const;

  const Description& description() const { return description_; }
  int64_t width() const { return width_; }
  int64_t row_bytes() const { return width_ * DataTypeBytes(description_.dtype); }
  int64_t rows() const { return rows_; }
  const Counters& counters() const { return base_->counters; }

  // Gives the rows as a trainer's lookup does. With `is_exact` they are not rounded to the
  // `transit_dtype`, and are not counted.
  absl::Status Lookup(std::span<const int64_t> ids, std::byte* out, bool is_exact) const;
  // Of a hashed table: the codes in a virtual shard that have rows, in ascending order.
  std::vector<int64_t> CodesIn(int64_t shard) const;
  // The range is as for a checkpoint::RowReader.
  absl::StatusOr<checkpoint::RowSet> Read(int64_t first, int64_t end) const;

  // These two are for before it is read. The first is for one that shares no rows.
  void Load(const checkpoint::RowSet& rows);
  absl::Status Change(const checkpoint::RowSet& rows);

  // Moves into the shared rows each layer that all of `live` have, which frees what it replaces.
  // `live` are the variables of that name in all steps that can still be read. One call at a time.
  void Fold(std::span<const Variable* const> live) const;

 private:
  struct Base {
    Base(RowArray rows, int64_t row_bytes) : array(std::move(rows)), folded(row_bytes) {}

    RowsMutex mutex;  // Also for the layers above it.
    const RowArray array;
    RowLayer folded;  // Hides the array's rows.
    Counters counters;
  };
  struct Batch;

  absl::Status CheckIds(std::span<const int64_t> ids) const;
  void Find(std::span<const int64_t> ids, Batch& batch) const;
  absl::StatusOr<int64_t> Gather(std::span<const int64_t> ids, std::byte* out) const;
  std::vector<int64_t> KeysOf(std::vector<int64_t> ids) const;
  int64_t CountPresent(std::span<const int64_t> ids) const;
  void FoldShard(RowLayer& layer, int64_t shard) const;

  std::string name_;
  Description description_;
  int64_t width_;
  int64_t rows_;
  std::shared_ptr<Base> base_;
  std::vector<std::shared_ptr<RowLayer>> layers_;  // The oldest first.
  bool has_own_layer_ = false;
};

}  // namespace blockmap::reading
