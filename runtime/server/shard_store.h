// A pserver's dealings with the folder of checkpoints. Its calls block, and come from one thread.
#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <vector>

#include "runtime/checkpoint/claimed_folder.h"
#include "runtime/checkpoint/writer.h"
#include "runtime/job/checkpoint_options.h"
#include "runtime/protocol/machine.h"
#include "runtime/update/shard.h"

namespace blockmap::server {

// Where a job's first values come from. It is numbers alone, so that a peer can name no path.
struct Origin {
  enum Kind : int32_t { kStartupProgram, kOwnCheckpoint, kContinued };

  Kind kind = kStartupProgram;
  checkpoint::Label label;  // Of kOwnCheckpoint.
  int64_t job_token = 0;    // Names pserver 0's probe. 0 if the job can only read.
};

struct Loaded {
  int64_t identity = 0;  // Equal on pservers that have read the same checkpoint.
  // For this job's trainers. Only pserver 0 has their state.
  checkpoint::JobRecord job;
};

class ShardStore {
 public:
  struct Settings {
    CheckpointOptions options;
    int index = 0;
    int threads = 1;
    std::function<absl::Status()> initialize;  // Gives the shard the values of a fresh start.
    protocol::Logger log;
  };

  // `shard` and `disk` must outlive the result. Pserver 0 claims the folder.
  static absl::StatusOr<std::unique_ptr<ShardStore>> Open(Settings settings, update::Shard& shard,
                                                          FileSystem& disk);

  const CheckpointOptions& options() const { return settings_.options; }
  // On pserver 0: what to try, in this order.
  const std::vector<Origin>& origins() const { return origins_; }

  // On pserver 0, from any thread. A job that resumes from a folder in which it cannot save may
  // read, and this is why it may take no step.
  const absl::Status& can_save() const { return folder_->can_save(); }

  // The first call on the other pservers also proves that they can save where pserver 0 does.
  // Damage is kDataLoss, after which another origin may be loaded.
  absl::StatusOr<Loaded> Load(const Origin& origin);
  // On pserver 0, when all have loaded, or the job is refused. A refused one leaves no file.
  void EndStart(bool is_refused);

  // On pserver 0, from any thread while no save is under way: a token that names the checkpoint
  // of `step` to all pservers.
  int64_t TokenFor(int64_t step) const;
  // Calls `release` once the shard may change again, if that is before it returns.
  absl::Status Save(int64_t token, bool is_last, absl::FunctionRef<void()> release);
  // On pserver 0, when all have saved, or failed to. Returns the new checkpoint.
  absl::StatusOr<std::filesystem::path> Settle(int64_t token, const absl::Status& shards,
                                               const checkpoint::JobRecord& job,
                                               bool prunes = true);
  // Adds the trainers' later states to the checkpoint that was settled last.
  void Amend(const std::filesystem::path& checkpoint, std::span<const TensorFile> states) const;

  // From any thread: makes a load or a save give up.
  void Cancel() { is_cancelled_ = true; }

 private:
  ShardStore(Settings settings, update::Shard& shard, FileSystem& disk)
      : settings_(std::move(settings)), shard_(shard), disk_(disk) {}

  absl::Status Claim();
  void SetPassedOverAside();
  void WarnIfUntidy(const absl::Status& status) const;
  absl::StatusOr<Loaded> LoadFrom(const std::filesystem::path& path, bool is_new_data);
  absl::Status LoadValues(const std::filesystem::path& path, const checkpoint::Manifest& manifest);
  std::optional<Mapping> TakeSnapshot(std::span<const update::Holding> holdings,
                                      std::span<const int64_t> starts,
                                      std::span<checkpoint::TablePart> tables);
  absl::Status CheckCancelled() const;

  const Settings settings_;
  update::Shard& shard_;
  FileSystem& disk_;
  std::unique_ptr<checkpoint::ClaimedFolder> folder_;  // On pserver 0.
  int64_t job_token_ = 0;
  std::vector<Origin> origins_;
  std::vector<checkpoint::Label> passed_over_;  // Newer than the checkpoint that was resumed.
  bool has_explained_pause_ = false;
  std::atomic<bool> is_cancelled_ = false;
};

}  // namespace blockmap::server
