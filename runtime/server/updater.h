// Applies one step to the shard, a slice at a time as its gradients arrive. A slice is a task, so
// receiving, updating and answering overlap each other and the trainers' backward pass.
#pragma once

#include <functional>
#include <vector>

#include "runtime/server/step_rates.h"
#include "runtime/server/store_scheduler.h"
#include "runtime/server/trainer_table.h"

namespace blockmap::server {

class Updater final : public StoreTask {
 public:
  // Told each range of a block that the step will not change again.
  using OnFinal = std::function<void(int block, int64_t begin, int64_t end)>;

  // The references must outlive it.
  Updater(const Host& host, StoreScheduler& scheduler, int64_t slice_elements, OnFinal on_final);

  // `slots` are in rank order, and the first that has samples has all its scalars.
  void Begin(int64_t step, std::span<TrainerSlot* const> slots);
  // Call it after a trainer has sent more of its step.
  void NoteArrival(const TrainerSlot& slot);
  absl::Status TakeTotals(const wire::Control& message);

  // Gives a new coordinator this server's sums of that step, since others may lack their totals.
  void RepeatPartialTotals(int64_t step) const;
  // The slice has only what has arrived by now. Tasks start in order, so a lookup never sees a push
  // that was sent after it.
  void SubmitIfHasWork();
  bool is_done() const { return state_ == State::kDone; }
  bool awaits_totals() const { return state_ == State::kAwaitsTotals; }
  // After a failure it does nothing more.
  const absl::Status& failure() const { return failure_; }
  // Once it is done: the step's distinct learning rates, and the first of the map's. That one is
  // NaN if this pserver does not have it, and absent after a step without samples.
  std::span<const double> rates() const { return rates_; }
  std::optional<double> first_rate() const { return first_rate_; }
  // Likewise the first total of its update, if it has any.
  std::optional<double> first_total() const { return first_total_; }

  void Run() override;
  bool is_long() const override { return is_long_; }

 private:
  enum class State { kDone, kBeginning, kRunning, kAwaitsTotals, kHasTotals, kFailed };
  struct Arrival {
    const update::Contribution* part;
    int block;
  };
  struct FinalRange {
    int block;
    int64_t begin;
    int64_t end;
  };

  bool HasWork() const;
  void OnStart() override;
  void OnFinish() override;
  absl::Status RunSlice();
  absl::Status CheckArrivedRows();
  absl::Status WriteAssignedBlocks();
  void SendPartialTotals();

  const Host& host_;
  StoreScheduler& scheduler_;
  const OnFinal on_final_;
  State state_ = State::kDone;
  int64_t step_ = 0;
  std::vector<GradientInbox*> inboxes_;  // Of the trainers that have samples.
  std::vector<GradientInbox*> inbox_of_rank_;
  std::vector<GradientInbox*> with_news_;
  bool has_backlog_ = false;
  bool is_long_ = false;
  absl::Status failure_;
  std::vector<wire::PartialTotals> partials_;  // Of the step, in a job that can get over a loss.

  // While a slice runs, these are the slice's alone.
  update::Round round_;
  StepRates step_rates_;
  State state_at_start_ = State::kDone;
  std::vector<const update::Contribution*> parts_;
  std::vector<Arrival> arrivals_;
  std::vector<double> totals_;
  std::vector<FinalRange> final_ranges_;
  absl::Status slice_failure_;
  std::optional<int> rank_at_fault_;
  std::span<const double> rates_;
  std::optional<double> first_rate_;
  std::optional<double> first_total_;
};

}  // namespace blockmap::server
