// Checks each frame of a trainer that has joined against where that trainer is in its step, and
// passes it to the part of the server that it is for.
#pragma once

#include "runtime/server/lookups.h"
#include "runtime/server/step_policy.h"
#include "runtime/server/store_requests.h"
#include "runtime/server/updater.h"

namespace blockmap::server {

class TrainerFrames {
 public:
  // The references must outlive it.
  TrainerFrames(const Host& host, TrainerTable& trainers, StoreScheduler& scheduler,
                StepPolicy& policy, Updater& updater, StoreRequests& requests,
                bool keeps_checkpoints);

  absl::StatusOr<wire::Destination> PlaceData(int rank, const wire::Header& header);
  absl::Status OnData(int rank, const wire::Header& header);
  absl::Status OnControl(int rank, const Envelope& envelope);
  void StartHeldLookups() { lookups_.StartHeld(); }

 private:
  std::optional<int> FindBlock(int64_t id);
  absl::Status OnInStep(TrainerSlot& slot, const Envelope& envelope);
  absl::Status OnBetweenSteps(TrainerSlot& slot, const Envelope& envelope);
  absl::Status OnBeginStep(TrainerSlot& slot, const wire::Control& message);
  absl::Status OnEndStep(TrainerSlot& slot);
  void OnFinish(TrainerSlot& slot, const Envelope& envelope);
  absl::Status CheckMayRequest(const TrainerSlot& slot) const;
  // Once the update has failed, its values are spoiled. A trainer that failed on them would break
  // the last good save off, so it is left waiting.
  bool ignores_reads() const { return !updater_.failure().ok(); }

  const Host& host_;
  TrainerTable& trainers_;
  StepPolicy& policy_;
  Updater& updater_;
  StoreRequests& requests_;
  Lookups lookups_;
  const bool takes_steps_;
  const bool keeps_checkpoints_;
  int last_block_ = 0;
};

}  // namespace blockmap::server
