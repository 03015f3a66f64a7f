// A trainer's part in checkpoints: it gives its state, marks or postpones each save that the
// coordinator announces, and gets its state back when it resumes.
#pragma once

#include <string>

#include "runtime/client/state_packer.h"
#include "runtime/client/steps.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::client {

class Checkpoints {
 public:
  struct PackedState {
    StatePacker::Packed own;
    StatePacker::Packed frozen;  // Null unless they have changed.
    int64_t position = 0;
    bool is_final = true;  // Or else a save that is due goes on waiting.
  };

  // The references must outlive it.
  Checkpoints(const BlockMap& map, int rank, const JobFacts& facts, PserverLinks& links,
              Requests& requests, const Steps& steps)
      : rank_(rank),
        facts_(facts),
        links_(links),
        requests_(requests),
        steps_(steps),
        packer_(map) {}

  // These two need no lock.
  const TrainerState& restored_state() const { return restored_; }
  absl::StatusOr<PackedState> Pack(const TrainerState& state) const;

  bool wants_state() const;
  bool is_urgent() const { return is_urgent_; }
  absl::Status GiveState(PackedState packed);
  absl::Status Postpone();
  // A save waits for the state no longer than until the next step.
  void OnBeginStep();
  absl::Status AskForSave(bool and_stop);
  absl::Status AwaitSave();
  // Once that has its answer: why the checkpoint was not saved, if it was not.
  std::string TakeFailure() { return std::exchange(failure_, ""); }
  // No save may be reading what is written.
  absl::Status AskToWrite();

  int64_t max_state_bytes() const { return packer_.max_bytes(); }
  absl::Status OnRestoredState(const Envelope& envelope);
  void OnNotice(int64_t save) { announced_ = std::max(announced_, save); }
  void OnSaveResult(const wire::SaveResult& result);
  void OnUrge() { is_urgent_ = true; }
  // A first notice names a save that was ordered without this process, so it cannot be postponed.
  void OnFirstValues() { MarkIfDue(); }

 private:
  bool is_mark_due() const { return announced_ > std::max(mark_, postponed_); }
  void SendState(const StatePacker::Packed& bytes, bool is_frozen, int64_t position);
  void AnswerSave();
  void MarkIfDue();

  const int rank_;
  const JobFacts& facts_;
  PserverLinks& links_;
  Requests& requests_;
  const Steps& steps_;
  const StatePacker packer_;

  int64_t announced_ = 0;
  int64_t mark_ = 0;
  int64_t postponed_ = 0;  // Since the last step.
  bool has_answered_ = false;
  bool is_urgent_ = false;
  bool may_write_ = false;
  std::string failure_;
  StatePacker::Packed sent_frozen_;
  TensorFile restored_own_;
  TensorFile restored_frozen_;
  TrainerState restored_;
};

}  // namespace blockmap::client
