// Loads a pserver's blocks from a checkpoint, and writes them to one. Its calls block, and come
// from one thread.
#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <vector>

#include "base/reporter.h"
#include "runtime/checkpoint/continuation.h"
#include "runtime/checkpoint/writer.h"
#include "runtime/job/checkpoint_options.h"
#include "runtime/server/shard_chains.h"
#include "runtime/server/shard_snapshot.h"
#include "runtime/wire/message.h"

namespace blockmap::server {

struct LoadedShard {
  uint64_t identity = 0;      // Equal on pservers that have read the same checkpoint.
  checkpoint::JobRecord job;  // Without the trainers' states.
  bool is_of_changed_model = false;
};

class ShardFiles {
 public:
  struct Settings {
    CheckpointOptions options;
    int index = 0;
    int threads = 1;
    std::function<absl::Status()> initialize;  // Gives the shard the values of a fresh start.
    int64_t min_chained_bytes = checkpoint::kMinChainedBytes;
  };

  // The references must outlive it.
  ShardFiles(Settings settings, update::Shard& shard, FileSystem& disk, Reporter& reporter)
      : settings_(std::move(settings)),
        shard_(shard),
        disk_(disk),
        reporter_(reporter),
        chains_(shard, settings_.min_chained_bytes),
        chain_writer_(disk) {}

  const CheckpointOptions& options() const { return settings_.options; }

  // The first call also proves that this pserver can save where the coordinator does. Damage is
  // kDataLoss, after which another source may be loaded.
  absl::StatusOr<LoadedShard> Load(const wire::Load& order);
  struct Duty {
    int64_t job_token;
    Roster roster;  // A block or a replicated persistable is saved by its primary.
  };
  // Calls `release` once the shard may change again, if that is before it returns. The last save
  // is always whole, since no later one could make up for a parent that turns out to be damaged.
  absl::Status Save(checkpoint::Label label, bool is_last, absl::FunctionRef<void()> release,
                    const std::optional<Duty>& duty = {});

  // From any thread: makes a load or a save give up.
  void Cancel() { is_cancelled_ = true; }
  void Uncancel() { is_cancelled_ = false; }

 private:
  absl::StatusOr<LoadedShard> LoadFrom(const std::filesystem::path& path, bool is_new_data);
  absl::Status LoadValues(const checkpoint::Source& source,
                          const checkpoint::Continuation& continuation);
  int64_t RoomForSnapshot() const;
  bool MayExtendChains() const;
  absl::Status Write(const std::filesystem::path& path, const ShardSnapshot& whole,
                     const std::vector<bool>& is_large,
                     std::span<const checkpoint::ChangedBlock> changed);
  absl::Status CheckCancelled() const;

  const Settings settings_;
  update::Shard& shard_;
  FileSystem& disk_;
  Reporter& reporter_;
  ShardChains chains_;
  checkpoint::ChainWriter chain_writer_;
  int64_t job_token_ = 0;
  Roster roster_{shard_.map().pservers.size()};
  int64_t saves_ = 0;
  bool has_explained_pause_ = false;
  std::atomic<bool> is_cancelled_ = false;
};

}  // namespace blockmap::server
