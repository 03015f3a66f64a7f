// Takes a job's checkpoints: wants them, orders them once the schedule has a moment, and completes
// them when every server has written its shard.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "runtime/coordinator/ack_collector.h"
#include "runtime/coordinator/checkpoint_folder.h"
#include "runtime/coordinator/records.h"
#include "runtime/coordinator/save_schedule.h"
#include "runtime/job/background.h"

namespace blockmap::coordinator {

class Saves {
 public:
  // The references must outlive it.
  Saves(const BlockMap& map, connection::Node& node, const Members& members, SaveSchedule& schedule,
        CheckpointFolder& folder, BackgroundExecutor& background, TrainerStates& states)
      : node_(node),
        members_(members),
        schedule_(schedule),
        folder_(folder),
        background_(background),
        mode_(map.mode),
        states_(states) {}

  const TrainerStates& states() const { return states_; }
  void Restore(const checkpoint::JobRecord& job, bool is_own_checkpoint);

  // In place of that, in a later epoch. Returns the last save that is over.
  int64_t TakeOver(const SaveRecord& record, const wire::Epoch& epoch,
                   std::span<const wire::Handover> handovers);
  SaveRecord Record() const;
  void OnTick();
  absl::Status OnState(int rank, const Envelope& envelope);
  void OnAskSave(const wire::AskSave& request);
  void OnStepApplied(int64_t step);
  void OnValuesWritten();
  absl::Status OnShardSaved(int server, const wire::Control& message);
  absl::Status OnUpdateFailed(int server, const wire::Control& message);

  // `can_announce` is false while some async trainer could not answer.
  void Advance(bool can_announce);
  bool may_announce() const;

  // From an order until that save is complete, or has failed.
  bool is_writing() const { return schedule_.ordered() > settled_; }
  // Of the last save that was settled.
  const absl::Status& failure() const { return failure_; }
  // Whether all trainers have finished, and what they have left is saved.
  bool is_done() const;

 private:
  void ClaimFolder();
  void GiveUpSave();
  void Order();
  void OnSettled(const absl::StatusOr<std::filesystem::path>& saved);
  void EndStoppedJob();
  void WriteAmendment();

  connection::Node& node_;
  const Members& members_;
  SaveSchedule& schedule_;
  CheckpointFolder& folder_;
  BackgroundExecutor& background_;
  const Mode mode_;
  TrainerStates& states_;

  // The last coordinator may hold the folder for a while yet.
  enum class Claim { kHeld, kTrying, kRefused };
  Claim claim_ = Claim::kHeld;
  Duration first_claim_{};
  Duration last_claim_{};
  absl::Status claim_failure_;

  int64_t first_step_ = 0;
  int64_t steps_ = 0;
  bool has_step_just_ended_ = false;
  bool has_seen_end_ = false;  // All trainers have finished, and that has been seen to.
  bool stop_is_wanted_ = false;
  std::string stop_reason_;  // Empty if the job was told to.
  // Of any server. It ends the job once the ordered save is settled.
  absl::Status update_failure_;

  // The save that was ordered last.
  wire::SaveShard order_;
  checkpoint::JobRecord job_;
  AckCollector acks_;
  Duration ordered_at_{};
  Duration pause_{};
  int64_t settled_ = 0;
  absl::Status failure_;

  std::optional<int64_t> saved_step_;  // Absent once a state or a value differs from what is saved.
  // As in the manifest, for the current step. It goes up with the first write after each save.
  int64_t rewrites_ = 0;
  bool are_values_saved_ = false;
  // The checkpoint whose values the shards still have, and whether a state has changed since.
  std::filesystem::path amendable_;
  bool is_amended_ = false;
};

}  // namespace blockmap::coordinator
