// A server's part in checkpoints. It puts off the steps that follow a trainer's mark, and takes its
// shard once it has the coordinator's order and every mark. So all shards hold the same pushes, in
// async mode too.
#pragma once

#include "runtime/job/background.h"
#include "runtime/server/shard_files.h"
#include "runtime/server/trainer_table.h"

namespace blockmap::server {

// Saves are numbered from 1. One that is cancelled is never ordered.
class ShardSaves {
 public:
  // The references must outlive it. Without checkpoints the pointers are null.
  ShardSaves(const Host& host, const TrainerTable& trainers, ShardFiles* files,
             BackgroundExecutor* background)
      : host_(host), trainers_(trainers), files_(files), background_(background) {}

  bool is_enabled() const { return files_ != nullptr; }
  int64_t last_taken() const { return taken_; }
  // Whether a save is reading the blocks.
  bool is_paused() const { return is_paused_; }
  bool is_writing() const { return is_writing_; }
  bool owes_shard() const { return (is_writing_ && !is_abandoned_) || order_.save() > taken_; }

  // Whether the trainer has marked a save that is neither taken nor cancelled.
  bool IsAwaitedBy(const TrainerSlot& slot) const;
  // Whether its next step or write must wait.
  bool Holds(const TrainerSlot& slot) const { return is_paused_ || IsAwaitedBy(slot); }

  absl::Status TakeOrder(const wire::Control& message);
  absl::Status TakeCancellation(const wire::Control& message);
  // At the end of an epoch, gives up the save that is ordered or under way.
  void Abandon();
  // In the next, saves go on from this number.
  void StartAfter(int64_t save) { taken_ = cancelled_ = save; }
  // While nothing is writing to the blocks.
  void TakeShardIfDue();
  // `reason` says why the job must stop. It is empty if the job was told to.
  void AskForSave(bool and_stop, const std::string& reason = "") const;

 private:
  void Unpause();

  const Host& host_;
  const TrainerTable& trainers_;
  ShardFiles* const files_;
  BackgroundExecutor* const background_;
  wire::SaveShard order_;  // The last.
  int64_t taken_ = 0;
  int64_t cancelled_ = 0;
  bool is_paused_ = false;
  bool is_writing_ = false;
  bool is_abandoned_ = false;  // What is being written.
  Duration taken_at_{};
  Duration pause_{};
};

}  // namespace blockmap::server
