// Tensors that one sync trainer sends to all others, by way of the coordinator.
#pragma once

#include <map>
#include <vector>

#include "runtime/client/reductions.h"
#include "runtime/client/state_packer.h"
#include "runtime/client/steps.h"
#include "runtime/connection/recent_broadcasts.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::client {

// When the others get a broadcast. Each has it by the end of that, whatever the timing.
enum class BroadcastTime {
  kNextAllReduce,
  kNextStep,
  kNextStepOrEnd,  // Trainers that have finished get it too.
};

class Broadcasts {
 public:
  // The references must outlive it.
  Broadcasts(const BlockMap& map, int rank, PserverLinks& links, const Steps& steps,
             const Reductions& reductions)
      : map_(map),
        rank_(rank),
        links_(links),
        steps_(steps),
        reductions_(reductions),
        packer_(map) {}

  // It needs no lock.
  absl::StatusOr<StatePacker::Packed> Pack(const TrainerState& tensors) const {
    return packer_.Pack(tensors, false);
  }
  absl::Status Send(const StatePacker::Packed& tensors, BroadcastTime time);

  // To a new coordinator.
  void Resend() const;
  // For a process that takes another's place: drops those that its state already has.
  void ForgetPast(const wire::ResumePoint& point);
  int64_t max_bytes() const { return packer_.max_bytes(); }
  absl::Status OnBroadcast(const Envelope& envelope);
  // Those whose time has come, in the order in which they were sent.
  std::vector<TensorFile> TakeDue();

 private:
  struct Received {
    wire::Broadcast broadcast;
    TensorFile tensors;
  };

  const BlockMap& map_;
  const int rank_;
  PserverLinks& links_;
  const Steps& steps_;
  const Reductions& reductions_;
  const StatePacker packer_;
  connection::RecentBroadcasts sent_;
  std::vector<Received> received_;
  std::map<int, wire::Broadcast> last_received_;  // By sender.
};

}  // namespace blockmap::client
