// Sends trainers their values, and the Done that lets them take the next step.
#pragma once

#include <deque>

#include "runtime/server/store_scheduler.h"
#include "runtime/server/trainer_table.h"

namespace blockmap::server {

class ValueSender {
 public:
  // The references must outlive it.
  ValueSender(const Host& host, TrainerTable& trainers, StoreScheduler& scheduler);

  // What each Done says from now on. A rate that this pserver does not know is NaN.
  void set_origin(wire::Done::Origin origin) { origin_ = origin; }
  void set_rate(double rate) { rate_ = rate; }
  void set_total(std::optional<double> total) { total_ = total; }

  // In sync mode, for a range that the step will not change again. It is not copied, since no
  // other step can begin before the trainer has it.
  void SendRange(TrainerSlot& slot, int block, int64_t begin, int64_t end) const;
  void SendDone(TrainerSlot& slot) const;
  // Between steps: all values, and then a Done. It does nothing while the copy for an earlier
  // process of the rank is still being made.
  void SendAll(TrainerSlot& slot);

 private:
  // The next async step changes the values while the trainer still reads them, so it gets a copy.
  class CopyTask final : public StoreTask {
   public:
    CopyTask(const ValueSender& sender, StoreScheduler& scheduler, TrainerSlot& slot)
        : StoreTask(scheduler, Access::kRead), sender_(sender), slot_(slot) {}

    void Run() override;
    bool is_long() const override;

    std::shared_ptr<TrainerMemory> memory;

   private:
    void OnFinish() override;

    const ValueSender& sender_;
    TrainerSlot& slot_;
  };

  void SendWholeBlocks(TrainerSlot& slot) const;

  const Host& host_;
  TrainerTable& trainers_;
  StoreScheduler& scheduler_;
  std::deque<CopyTask> copies_;  // By rank.
  wire::Done::Origin origin_ = wire::Done::STARTUP_PROGRAM;
  double rate_ = 0;
  std::optional<double> total_;
};

}  // namespace blockmap::server
