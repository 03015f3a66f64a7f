// Writes each step to the training log and the row profile. That may touch a disk, so it is a task,
// which runs after the step's answers have left.
#pragma once

#include <vector>

#include "runtime/server/store_scheduler.h"
#include "runtime/server/trainer_table.h"

namespace blockmap::server {

class StepLog final : public StoreTask {
 public:
  // The references must outlive it.
  StepLog(const Host& host, const TrainerTable& trainers, StoreScheduler& scheduler,
          PserverLog& log);

  // The next step is timed from now.
  void RestartClock() { last_step_end_ = host_.node.now(); }
  // It must not be pending.
  void Record(int64_t step, std::span<TrainerSlot* const> slots, std::span<const double> rates);
  // Once the process's threads have stopped.
  void Flush();

  void Run() override;
  bool is_long() const override { return touches_disk_; }

 private:
  void OnFinish() override {}

  const Host& host_;
  const TrainerTable& trainers_;
  StoreScheduler& scheduler_;
  PserverLog& log_;
  Duration last_step_end_{};

  std::optional<PserverStep> unwritten_;
  bool touches_disk_ = false;
  int64_t stepping_trainers_ = 0;
  std::vector<double> rates_;
  std::vector<TrainerTotals> totals_;
};

}  // namespace blockmap::server
