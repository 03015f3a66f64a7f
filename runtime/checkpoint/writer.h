// A save. Each pserver writes its shard into the checkpoint's folder, and pserver 0 then adds the
// rest, the manifest last. Until that is whole there is no checkpoint.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/key_shard.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/markers.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::checkpoint {

struct Range {
  const Persistable* persistable = nullptr;
  int64_t offset_elements = 0;
  int64_t size_elements = 0;
};

// A block of a hashed table.
struct TablePart {
  SavedTable table;  // Without pieces.
  int64_t first_shard = 0;
  std::vector<KeyCounts> counts;
  // Writes the KeyShard at an index into `counts`.
  std::function<void(size_t index, std::byte* out)> fill;

  int64_t BytesOfShard(size_t index) const {
    return KeyShard::Bytes(counts[index], table.row_bytes());
  }
  int64_t Bytes() const;  // With the counts, which come first.
};

// `source` is asked for parts of `ranges`, by index and counted from the range's start.
absl::Status WriteShard(FileSystem& disk, const std::filesystem::path& checkpoint,
                        const WriterId& writer, std::span<const Range> ranges, TensorSource source,
                        std::span<const TablePart> tables = {});

struct TrainerRecord {
  int64_t steps = 0;
  TensorFile state;  // Without bytes if it has given none.
  int64_t position = 0;
};

// All of a checkpoint but its shards.
struct JobRecord {
  int64_t step = 0;
  std::vector<TrainerRecord> trainers;
  TensorFile frozen;
};

// Once every pserver's WriteShard has succeeded.
absl::Status Commit(FileSystem& disk, const std::filesystem::path& checkpoint, int64_t job_token,
                    const BlockMap& map, const JobRecord& job);

}  // namespace blockmap::checkpoint
