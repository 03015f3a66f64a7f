// Tensors that one sync trainer sends to all others, by way of the coordinator.
#pragma once

#include <vector>

#include "runtime/client/state_packer.h"
#include "runtime/client/steps.h"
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
  Broadcasts(const BlockMap& map, PserverLinks& links, const Steps& steps)
      : map_(map), links_(links), steps_(steps), packer_(map) {}

  // It needs no lock.
  absl::StatusOr<StatePacker::Packed> Pack(const TrainerState& tensors) const {
    return packer_.Pack(tensors, false);
  }
  absl::Status Send(const StatePacker::Packed& tensors, BroadcastTime time);

  int64_t max_bytes() const { return packer_.max_bytes(); }
  absl::Status OnBroadcast(const Envelope& envelope);
  // Those whose time has come, in the order in which they were sent.
  std::vector<TensorFile> TakeDue();

 private:
  struct Received {
    int64_t step;
    TensorFile tensors;
  };

  const BlockMap& map_;
  PserverLinks& links_;
  const Steps& steps_;
  const StatePacker packer_;
  std::vector<Received> received_;
};

}  // namespace blockmap::client
