#include <algorithm>
#include <limits>

#include "runtime/server/step_policy.h"

namespace blockmap::server {
namespace {

void NameStep(const TrainerSlot& slot, wire::AsyncStep& out) {
  out.set_rank(slot.rank);
  out.set_step(slot.inbox->contribution().step);
}

class AsyncSteps final : public StepPolicy {
 public:
  AsyncSteps(const Host& host, TrainerTable& trainers, const ShardSaves& saves,
             std::optional<int64_t> staleness)
      : host_(host),
        trainers_(trainers),
        saves_(saves),
        staleness_(staleness),
        is_prepared_(trainers.size()) {}

  void TakeNextStep(std::vector<TrainerSlot*>& slots) override {
    if (committed_.empty() || saves_.Holds(*committed_.front())) return;
    slots.push_back(committed_.front());
    committed_.erase(committed_.begin());
  }

  // From here on only the coordinator decides whether the step is applied.
  void OnClosed(TrainerSlot& slot) override {
    is_prepared_[slot.rank] = true;
    const wire::Message message;
    NameStep(slot, *message->mutable_prepared());
    host_.TellCoordinator(*message);
  }

  void OnAbandoned(TrainerSlot& slot) override {
    if (slot.phase == TrainerSlot::Phase::kOpen) {
      host_.trace.End(TrackOfTrainer(slot.rank));
      return trainers_.Vacate(slot);
    }
    if (!is_prepared_[slot.rank]) return;  // It is committed.
    const wire::Message message;
    NameStep(slot, *message->mutable_withdraw());
    host_.TellCoordinator(*message);
  }

  absl::Status OnDecision(const wire::Control& message) override {
    const wire::AsyncStep& step = message.has_commit() ? message.commit() : message.discard();
    if (message.has_step_committed() || step.rank() < 0 || step.rank() >= trainers_.size())
      return wire::Unexpected(message);
    TrainerSlot& slot = trainers_[step.rank()];
    const bool is_prepared =
        is_prepared_[slot.rank] && slot.inbox->contribution().step == step.step();
    if (message.has_commit()) {
      if (!is_prepared) return wire::Unexpected(message);
      is_prepared_[slot.rank] = false;
      committed_.push_back(&slot);
    } else if (is_prepared && slot.connection == nullptr) {
      is_prepared_[slot.rank] = false;
      trainers_.Vacate(slot);
    }
    return absl::OkStatus();
  }

  std::optional<Pace> pace() const override {
    if (!staleness_) return std::nullopt;
    int64_t slowest = std::numeric_limits<int64_t>::max();
    for (const TrainerSlot& slot : trainers_.slots()) {
      // One that a save holds back cannot catch up.
      if (!slot.is_finished && !slot.away_since && !saves_.IsAwaitedBy(slot)) {
        slowest = std::min(slowest, slot.steps);
      }
    }
    return Pace{slowest, *staleness_};
  }

 private:
  const Host& host_;
  TrainerTable& trainers_;
  const ShardSaves& saves_;
  const std::optional<int64_t> staleness_;
  std::vector<bool> is_prepared_;        // By rank.
  std::vector<TrainerSlot*> committed_;  // In the coordinator's order.
};

}  // namespace

std::unique_ptr<StepPolicy> MakeAsyncSteps(const Host& host, TrainerTable& trainers,
                                           const ShardSaves& saves,
                                           std::optional<int64_t> staleness) {
  return std::make_unique<AsyncSteps>(host, trainers, saves, staleness);
}

}  // namespace blockmap::server
