// Decides whose gradients make up a server's next step, and when a trainer may go on.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/server/shard_saves.h"
#include "runtime/server/trainer_table.h"

namespace blockmap::server {

class StepPolicy {
 public:
  virtual ~StepPolicy() = default;

  // Fills the empty `slots` in rank order, if a step can begin.
  virtual void TakeNextStep(std::vector<TrainerSlot*>& slots) = 0;
  // The trainer has sent its whole step.
  virtual void OnClosed(TrainerSlot& /*slot*/) {}
  // The trainer is gone in the middle of a step, and the job goes on. The slot is vacated once that
  // step has been applied or dropped.
  virtual void OnAbandoned(TrainerSlot& /*slot*/) {}
  // A commit or a discard.
  virtual absl::Status OnDecision(const wire::Control& message) {
    return wire::Unexpected(message);
  }
  // Where sync steps are committed: the one that the coordinator has been told of, until it begins.
  struct Prepared {
    std::vector<TrainerSlot*> slots;
    bool is_committed = false;
  };
  virtual Prepared* prepared() { return nullptr; }

  // If trainers are kept near each other: the steps of the slowest, and how far ahead one may be.
  struct Pace {
    int64_t slowest_steps;
    int64_t staleness;
  };
  virtual std::optional<Pace> pace() const { return std::nullopt; }
};

// A step has every trainer that has not finished. It begins once all have begun theirs. In a job
// that can get over a loss it begins only once the coordinator has heard that every server has the
// whole of it, so that it can be applied everywhere, or else taken again from the same values.
std::unique_ptr<StepPolicy> MakeSyncSteps(const Host& host, TrainerTable& trainers,
                                          const ShardSaves& saves);

// A step is one trainer's. The job outlives a trainer that dies while it sends a step, so such a
// step must be applied by all pservers or by none. The coordinator decides, in a two-phase commit.
std::unique_ptr<StepPolicy> MakeAsyncSteps(const Host& host, TrainerTable& trainers,
                                           const ShardSaves& saves,
                                           std::optional<int64_t> staleness);

}  // namespace blockmap::server
