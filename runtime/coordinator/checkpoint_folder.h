// The coordinator's dealings with the folder of checkpoints: all but the shards. Unless a comment
// says otherwise its calls block, and come from one thread.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "base/reporter.h"
#include "runtime/checkpoint/claimed_folder.h"
#include "runtime/checkpoint/continuation.h"
#include "runtime/checkpoint/writer.h"
#include "runtime/job/checkpoint_options.h"
#include "runtime/wire/message.h"

namespace blockmap::coordinator {

struct LoadedJob {
  uint64_t identity = 0;  // Equal to that of the servers if they have read the same checkpoint.
  checkpoint::JobRecord job;
  checkpoint::Continuation continuation;
};

class CheckpointFolder {
 public:
  // The references must outlive the result.
  static absl::StatusOr<std::unique_ptr<CheckpointFolder>> Claim(CheckpointOptions options,
                                                                 const BlockMap& map,
                                                                 FileSystem& disk,
                                                                 Reporter& reporter);

  // For a pserver that may come to coordinate a job that is running.
  CheckpointFolder(CheckpointOptions options, const BlockMap& map, FileSystem& disk,
                   Reporter& reporter)
      : options_(std::move(options)), map_(map), disk_(disk), reporter_(reporter) {}
  // A coordinator holds the folder for one epoch, since the next may have another.
  void Release() { folder_.reset(); }
  absl::Status ClaimAgain();

  // These four are for any thread.
  const CheckpointOptions& options() const { return options_; }
  // What to load, in the order in which to try.
  const std::vector<wire::Load>& sources() const { return sources_; }
  // A job that resumes from a folder in which it cannot save may read, and this is why it may take
  // no step.
  const absl::Status& can_save() const { return can_save_; }
  int64_t job_token() const { return job_token_; }

  // Damage is kDataLoss, after which another source may be loaded.
  absl::StatusOr<LoadedJob> Load(const wire::Load& source);
  // When all have loaded, or the job is refused. A refused one leaves no file.
  void EndStart(bool is_refused);

  // From any thread, while no save is under way.
  checkpoint::Label NextLabel(int64_t step) const { return folder_->NextLabel(step); }
  void BeginSave(checkpoint::Label label);
  // When all servers have saved, or failed to. Returns the new checkpoint.
  absl::StatusOr<std::filesystem::path> Settle(checkpoint::Label label, const absl::Status& shards,
                                               const checkpoint::JobRecord& job,
                                               bool prunes = true);
  // Adds the trainers' later states to the checkpoint that was settled last.
  void Amend(const std::filesystem::path& checkpoint, std::span<const TensorFile> states) const;

 private:
  void DescribeFindings() const;
  void AddSource(wire::Load::Source source, checkpoint::Label label);
  absl::StatusOr<LoadedJob> LoadFrom(const std::filesystem::path& path, bool is_new_data) const;
  void SetPassedOverAside(checkpoint::Label saved);
  void WarnIfUntidy(const absl::Status& status) const;

  const CheckpointOptions options_;
  const BlockMap& map_;
  FileSystem& disk_;
  Reporter& reporter_;
  std::unique_ptr<checkpoint::ClaimedFolder> folder_;
  absl::Status can_save_;
  int64_t job_token_ = 0;  // 0 if the job can only read.
  std::vector<wire::Load> sources_;
  bool is_claimed_again_ = false;
  std::vector<checkpoint::Label> passed_over_;  // Newer than the checkpoint that was resumed.
};

inline checkpoint::Label LabelOf(const wire::Load& source) {
  return {source.step(), source.revision()};
}

}  // namespace blockmap::coordinator
