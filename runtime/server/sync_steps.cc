#include "runtime/server/step_policy.h"

namespace blockmap::server {
namespace {

// Fills `slots` if every trainer that has not finished has begun an update.
void FindStep(TrainerTable& trainers, const ShardSaves& saves, std::vector<TrainerSlot*>& slots) {
  const int stepping =
      trainers.Count(TrainerSlot::Phase::kOpen) + trainers.Count(TrainerSlot::Phase::kClosed);
  if (stepping == 0 || stepping + trainers.finished() < trainers.size()) return;
  bool has_scalars = false;
  for (TrainerSlot& slot : trainers.slots()) {
    if (!slot.is_stepping()) continue;
    if (slot.inbox->purpose() != wire::BeginStep::UPDATE) return slots.clear();
    // The scalars are those of the lowest rank that has samples.
    const bool gives_scalars = !has_scalars && slot.inbox->contribution().samples > 0;
    if (saves.Holds(slot) || (gives_scalars && !slot.inbox->has_scalars())) return slots.clear();
    has_scalars |= gives_scalars;
    slots.push_back(&slot);
  }
}

class SyncSteps final : public StepPolicy {
 public:
  SyncSteps(TrainerTable& trainers, const ShardSaves& saves) : trainers_(trainers), saves_(saves) {}

  void TakeNextStep(std::vector<TrainerSlot*>& slots) override {
    FindStep(trainers_, saves_, slots);
  }

 private:
  TrainerTable& trainers_;
  const ShardSaves& saves_;
};

class CommittedSyncSteps final : public StepPolicy {
 public:
  CommittedSyncSteps(const Host& host, TrainerTable& trainers, const ShardSaves& saves)
      : host_(host), trainers_(trainers), saves_(saves) {}

  void TakeNextStep(std::vector<TrainerSlot*>& slots) override {
    if (prepared_.is_committed && !saves_.is_paused()) {
      prepared_.is_committed = false;
      return slots.swap(prepared_.slots);
    }
    if (!prepared_.slots.empty() || trainers_.Count(TrainerSlot::Phase::kOpen) > 0) return;
    FindStep(trainers_, saves_, prepared_.slots);
    if (prepared_.slots.empty()) return;
    const wire::Message message;
    message->mutable_step_prepared();
    host_.TellCoordinator(*message);
  }

  absl::Status OnDecision(const wire::Control& message) override {
    if (!message.has_step_committed() || prepared_.slots.empty() ||
        std::exchange(prepared_.is_committed, true)) {
      return wire::Unexpected(message);
    }
    return absl::OkStatus();
  }

  Prepared* prepared() override { return &prepared_; }

 private:
  const Host& host_;
  TrainerTable& trainers_;
  const ShardSaves& saves_;
  Prepared prepared_;
};

}  // namespace

std::unique_ptr<StepPolicy> MakeSyncSteps(const Host& host, TrainerTable& trainers,
                                          const ShardSaves& saves) {
  if (host.is_resilient) return std::make_unique<CommittedSyncSteps>(host, trainers, saves);
  return std::make_unique<SyncSteps>(trainers, saves);
}

}  // namespace blockmap::server
