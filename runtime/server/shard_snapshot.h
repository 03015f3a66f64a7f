// What a pserver saves whole. It reads the shard itself until Copy has succeeded.
#pragma once

#include <optional>
#include <vector>

#include "runtime/checkpoint/piece_file.h"
#include "runtime/job/roster.h"
#include "runtime/update/shard.h"

namespace blockmap::server {

class ShardSnapshot {
 public:
  // `shard` must outlive it. It leaves out the blocks that `is_left_out` marks, and the replicated
  // state that another pserver saves.
  ShardSnapshot(const update::Shard& shard, int pserver, const Roster& roster,
                const std::vector<bool>& is_left_out);

  int64_t bytes() const;
  // False if there is no memory for it.
  bool Copy(int threads);

  // Writes what belongs to the blocks that `is_wanted` accepts. Replicated state has the block -1.
  absl::StatusOr<checkpoint::Manifest> Write(
      FileSystem& disk, const std::filesystem::path& path,
      absl::FunctionRef<bool(int block)> is_wanted,
      absl::FunctionRef<absl::Status()> check_cancelled) const;

 private:
  int64_t tables_start() const;

  const update::Shard& shard_;
  std::vector<update::Holding> holdings_;
  std::vector<int64_t> starts_ = {0};  // Of each holding in the copy, and of what follows.
  std::vector<checkpoint::TablePart> tables_;
  std::vector<int> blocks_of_tables_;
  std::optional<Mapping> copy_;
};

}  // namespace blockmap::server
