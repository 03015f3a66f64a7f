// A save. Each pserver writes its shard into the checkpoint's folder, and pserver 0 then adds the
// rest, the manifest last. Until that is whole there is no checkpoint.
#pragma once

#include <filesystem>
#include <vector>

#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/markers.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::checkpoint {

// Marks the folder as unfinished. Returns the path of the pserver's own file in it.
absl::StatusOr<std::filesystem::path> BeginShard(FileSystem& disk,
                                                 const std::filesystem::path& checkpoint,
                                                 const WriterId& writer);
// `index` has all that the pserver has written or linked, its own file first.
absl::Status EndShard(FileSystem& disk, const std::filesystem::path& checkpoint,
                      const WriterId& writer, const Manifest& index);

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
  int64_t rewrites = 0;         // As in the manifest.
  std::vector<bool> has_shard;  // By pserver. Empty: all of the map's have one.
};

// Once every pserver's EndShard has succeeded.
absl::Status Commit(FileSystem& disk, const std::filesystem::path& checkpoint, int64_t job_token,
                    const BlockMap& map, const JobRecord& job);

}  // namespace blockmap::checkpoint
