// Reads a table of either kind by its rows, or only those that differ from an earlier checkpoint's.
#pragma once

#include <optional>

#include "runtime/checkpoint/table_reader.h"

namespace blockmap::checkpoint {

// A checkpoint whose manifest has been read.
struct Source {
  // `path` is as Locate takes it. Errors name the checkpoint.
  static absl::StatusOr<Source> Open(const std::filesystem::path& path);

  std::filesystem::path path;
  Manifest manifest;
};

// A range counts a hashed table's virtual shards, and a bounded table's rows. It may be up to
// stride() long, which is about a megabyte or else one shard. Errors name the checkpoint.
class RowReader {
 public:
  // `source` must outlive it, and have a tensor with elements or a hashed table of that name.
  RowReader(const Source& source, const std::string& name, bool with_state);

  bool is_hashed() const { return table_ != nullptr; }
  DataType dtype() const { return is_hashed() ? table_->dtype : tensor_->dtype; }
  // The table, and with state a hashed table's optimizer's.
  std::span<const SavedColumn> columns() const { return columns_; }
  int64_t size() const { return is_hashed() ? Hashing::kShards : tensor_->rows(); }
  int64_t stride() const;

  absl::StatusOr<RowSet> Read(int64_t first, int64_t end);
  // Reads only the chain's changes. Absent if the chain does not go back to the checkpoint whose
  // manifest has the checksum `parent`.
  absl::StatusOr<std::optional<RowSet>> ReadChanges(int64_t first, int64_t end,
                                                    const std::string& parent);

 private:
  absl::StatusOr<RowSet> ReadBounded(int64_t first, int64_t end);
  absl::StatusOr<std::optional<RowSet>> ReadBoundedChanges(int64_t first, int64_t end,
                                                           const std::string& parent);

  const Source& source_;
  const SavedTable* table_ = nullptr;
  const SavedTensor* tensor_ = nullptr;
  std::vector<SavedColumn> columns_;
  std::optional<TableReader> table_reader_;
  Reader reader_;
};

// The rows of `now` that are new or differ, and the ids that only `earlier` has.
RowSet Difference(const RowSet& now, const RowSet& earlier);

}  // namespace blockmap::checkpoint
