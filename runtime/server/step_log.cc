#include "runtime/server/step_log.h"

namespace blockmap::server {

// It counts as a write, since it reads the counters that lookups add to.
StepLog::StepLog(const Host& host, const TrainerTable& trainers, StoreScheduler& scheduler,
                 PserverLog& log)
    : StoreTask(scheduler, Access::kWrite),
      host_(host),
      trainers_(trainers),
      scheduler_(scheduler),
      log_(log) {}

void StepLog::Record(int64_t step, std::span<TrainerSlot* const> slots,
                     std::span<const double> rates) {
  int64_t samples = 0;
  bool has_counts = true;
  for (const TrainerSlot* slot : slots) {
    samples += slot->inbox->contribution().samples;
    has_counts &= slot->inbox->counts_samples();
  }
  stepping_trainers_ = std::ssize(slots);
  rates_.assign(rates.begin(), rates.end());
  totals_.clear();
  for (const TrainerSlot& slot : trainers_.slots()) totals_.push_back(slot.totals());
  unwritten_ = {.step = step,
                .seconds = std::chrono::duration<double>(host_.node.now() - last_step_end_).count(),
                .samples = has_counts ? std::optional(samples) : std::nullopt,
                .learning_rates = rates_,
                .trainers = totals_};
  touches_disk_ = log_.IsDue(step) || (host_.profile != nullptr && host_.profile->is_due());
  RestartClock();
  scheduler_.Submit(*this);
}

void StepLog::Run() {
  unwritten_->device_memory = host_.shard.device().peaks();
  log_.Record(*unwritten_);
  unwritten_.reset();
  if (host_.profile != nullptr) host_.profile->EndStep(stepping_trainers_);
}

void StepLog::Flush() {
  if (unwritten_) Run();
  log_.Flush();
}

}  // namespace blockmap::server
