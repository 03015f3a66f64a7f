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

  // A later write must ask again, so that the coordinator hears of it.
  void EndWriting() { may_write_ = false; }
  absl::StatusOr<StatePacker::Packed> PackOwn(const TrainerState& state) const {
    return packer_.Pack(state, false);
  }

  // For a new epoch: the first when it has joined, and the other when it may go on.
  void HandOver(wire::Handover& handover) const;
  void Resend(bool awaits_leave_to_write, bool awaits_result);
  // For a process that has not trained yet, whose next epoch may restore another.
  void ForgetRestoredState();

  int64_t max_state_bytes() const { return packer_.max_bytes(); }
  absl::Status OnRestoredState(const Envelope& envelope);
  // `steps` are those of this trainer that have been applied.
  void OnNotice(int64_t save, int64_t steps);
  void OnSaveResult(const wire::SaveResult& result);
  void OnUrge() { is_urgent_ = true; }
  // A first notice names a save that was ordered without this process, so it cannot be postponed.
  void OnFirstValues() { MarkIfDue(); }

 private:
  bool is_mark_due() const { return announced_ > std::max(mark_, postponed_); }
  void SendState(wire::Payload bytes, bool is_frozen, int64_t position) const;
  void SendMark() const;
  void SendPostponement() const;
  void SendWish() const;
  void SendAwait();
  void SendAskToWrite();
  void AnswerSave();
  void MarkIfDue();

  const int rank_;
  const JobFacts& facts_;
  PserverLinks& links_;
  Requests& requests_;
  const Steps& steps_;
  const StatePacker packer_;

  int64_t announced_ = 0;
  int64_t announced_after_ = 0;  // Steps.
  int64_t mark_ = 0;
  int64_t last_postponed_ = 0;
  int64_t written_after_mark_ = 0;
  std::optional<bool> wish_;  // For a save that has not been announced: whether to stop then.
  wire::SaveResult last_result_;
  int64_t postponed_ = 0;  // Since the last step.
  bool has_answered_ = false;
  bool is_urgent_ = false;
  bool may_write_ = false;
  std::string failure_;
  StatePacker::Packed sent_frozen_;
  StatePacker::Packed sent_own_;
  int64_t sent_position_ = 0;
  TensorFile restored_own_;
  TensorFile restored_frozen_;
  TrainerState restored_;
};

}  // namespace blockmap::client
