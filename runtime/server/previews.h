// Shows sync trainers their combined gradient before the step that applies it.
//
// A preview is sent like a step, and changes nothing. The other trainers need not ask for one too:
// a step that waits to be applied gives its gradients just as well.
#pragma once

#include <vector>

#include "runtime/server/store_scheduler.h"
#include "runtime/server/trainer_table.h"
#include "runtime/update/row_union.h"

namespace blockmap::server {

class Previews final : public StoreTask {
 public:
  // The references must outlive it.
  Previews(const Host& host, TrainerTable& trainers, StoreScheduler& scheduler)
      : StoreTask(scheduler, Access::kRead),
        host_(host),
        trainers_(trainers),
        scheduler_(scheduler) {}

  // It is due when every unfinished trainer has sent all its gradients, and one waits to see them.
  // Until then, pserver 0 tells the others that one waits.
  void StartIfDue();

  // A trainer may have had an answer and changed its gradients since, while another's was lost with
  // an epoch. So one that asks again before the next step gets the same.
  void set_may_repeat(bool may_repeat) { may_repeat_ = may_repeat && trainers_.size() > 1; }

  // Whether the trainer has had an answer in this step that the others may yet have to ask for.
  bool IsAhead(const TrainerSlot& slot) const {
    return may_repeat_ && slot.inbox && slot.previewed.step == slot.steps + 1 &&
           slot.inbox->contribution().step == slot.previewed.step;
  }

  void Run() override;
  bool is_long() const override;

 private:
  struct Part {
    int rank;
    const GradientInbox* inbox;
    double weight;
  };
  struct Result {
    bool is_present = false;  // Some trainer has a gradient of the block.
    int64_t row_count = 0;
    wire::SharedBuffer rows;  // Ids, and then their values.
  };

  void Repeat();
  void Announce();
  void Answer(TrainerSlot& slot);
  bool SharesAnswers(const TrainerMemory& memory) const;
  void ChooseParts();
  absl::Status Combine(int block);
  absl::Status CombineDense(const OwnedBlock& owned);
  void CombineRows(const OwnedBlock& owned, Result& result);
  void OnFinish() override;
  void SendBlock(TrainerSlot& slot, int block) const;

  const Host& host_;
  TrainerTable& trainers_;
  StoreScheduler& scheduler_;
  std::vector<TrainerSlot*> askers_;
  wire::Previewed facts_;
  int64_t serial_ = 0;  // Of the last that was worked out.
  bool may_repeat_ = false;
  int closed_when_announced_ = 0;
  std::optional<int64_t> announced_collectives_;

  // While the task runs, these are the task's alone.
  std::vector<Part> parts_;
  std::vector<std::shared_ptr<TrainerMemory>> memories_;  // Of the askers.
  std::vector<kernels::Source> sources_;
  std::vector<std::byte*> destinations_;
  std::vector<Result> results_;  // By block.
  // What links send, laid out like the arena. It needs no copy, since the next preview cannot begin
  // before every asker has this one.
  Mapping dense_;
  update::RowUnion row_union_;
  std::vector<int64_t> touched_rows_;
  absl::Status failure_;
  std::optional<int> rank_at_fault_;
};

}  // namespace blockmap::server
