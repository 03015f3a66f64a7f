#include "runtime/server/step_policy.h"

namespace blockmap::server {
namespace {

class SyncSteps final : public StepPolicy {
 public:
  SyncSteps(TrainerTable& trainers, const ShardSaves& saves) : trainers_(trainers), saves_(saves) {}

  void TakeNextStep(std::vector<TrainerSlot*>& slots) override {
    const int stepping =
        trainers_.Count(TrainerSlot::Phase::kOpen) + trainers_.Count(TrainerSlot::Phase::kClosed);
    if (stepping == 0 || stepping + trainers_.finished() < trainers_.size()) return;
    bool has_scalars = false;
    for (TrainerSlot& slot : trainers_.slots()) {
      if (!slot.is_stepping()) continue;
      if (slot.inbox->purpose() != wire::BeginStep::UPDATE) return slots.clear();
      // The scalars are those of the lowest rank that has samples.
      const bool gives_scalars = !has_scalars && slot.inbox->contribution().samples > 0;
      if (saves_.Holds(slot) || (gives_scalars && !slot.inbox->has_scalars())) return slots.clear();
      has_scalars |= gives_scalars;
      slots.push_back(&slot);
    }
  }

 private:
  TrainerTable& trainers_;
  const ShardSaves& saves_;
};

}  // namespace

std::unique_ptr<StepPolicy> MakeSyncSteps(TrainerTable& trainers, const ShardSaves& saves) {
  return std::make_unique<SyncSteps>(trainers, saves);
}

}  // namespace blockmap::server
