// Writes some ranges of variables into one file of a checkpoint.
#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "runtime/checkpoint/key_shard.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::checkpoint {

struct Range {
  const Persistable* persistable = nullptr;
  int64_t offset_elements = 0;
  int64_t size_elements = 0;
};

// A block of a hashed table, or the keys of one that have changed.
struct TablePart {
  SavedTable table;  // Without pieces.
  int64_t first_shard = 0;
  std::vector<KeyCounts> counts;
  // Writes the KeyShard at an index into `counts`.
  std::function<absl::Status(size_t index, std::byte* out)> fill;
  bool is_change = false;

  int64_t BytesOfShard(size_t index) const {
    return KeyShard::Bytes(counts[index], table.row_bytes(), is_change);
  }
  int64_t Bytes() const;  // With the counts, which come first.
};

// The rows that have changed in a block of a bounded table.
struct ChangedRows {
  std::vector<Range> ranges;  // The block, and each tensor of its optimizer's state.
  std::vector<int64_t> ids;   // Ascending, and counted within the whole table.
  std::vector<std::vector<std::byte>> values;  // By range.
};

// These return a manifest of just that file. Changes are still without their parent.

// `source` is asked for parts of `ranges`, by index and counted from the range's start.
absl::StatusOr<Manifest> WritePieces(FileSystem& disk, const std::filesystem::path& path,
                                     std::span<const Range> ranges, TensorSource source,
                                     std::span<const TablePart> tables);
absl::StatusOr<Manifest> WriteChangedRows(FileSystem& disk, const std::filesystem::path& path,
                                          const ChangedRows& rows);

}  // namespace blockmap::checkpoint
