// One step's update of a shard, done a slice at a time as gradients arrive.
#pragma once

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/update/row_union.h"
#include "runtime/update/shard.h"

namespace blockmap::update {

// One trainer's part in a step.
struct Contribution {
  int rank = 0;
  int64_t step = 0;  // The trainer's own count, from 1.
  int64_t samples = 0;
  double rate = 0;  // NaN unless the trainer sets it.
  std::vector<double> scalars;
  bool closed = false;  // Nothing more will come.
  // By block. Rows arrive all at once, and then count as the whole block.
  std::vector<kernels::Source> gradients;
  std::vector<int64_t> arrived_elements;
  // By block, or empty: whether the trainer has no gradient of it. An absent block counts as
  // having arrived.
  std::vector<bool> is_absent;
};

// Any thread may call a Round, but only one at a time. Work must not run while the shard is being
// read (see shard.h). It spreads over the device's threads, which have all finished when it
// returns, and calls `on_final` on the calling thread. The results have the same bits for any
// number of threads.
class Round {
 public:
  enum class State { kIdle, kRunning, kNeedsTotals };
  // Called with each range of a block that this step will not change again.
  using OnFinal = absl::FunctionRef<void(int block, int64_t begin, int64_t end)>;

  Round(const Shard& shard, int64_t slice_elements);

  State state() const { return state_; }
  // `parts` must be in rank order, and each must have samples. All scalars of the first must have
  // arrived.
  void Begin(std::span<const Contribution* const> parts);
  // Call after a part has got more of `block`.
  void NoteArrival(int block);
  bool HasWork() const;
  absl::Status Work(OnFinal on_final);

  // In state kNeedsTotals: the stage that has ended, and this pserver's part of a total.
  const Stage& stage() const { return shard_.compiled().stages[stage_]; }
  const kernels::ExactSum& sum(const Total::Part& part) const { return sums_[part.sum]; }
  // In the order of stage().totals.
  void GiveTotals(std::span<const double> values);

 private:
  struct Progress {
    size_t pass = 0;
    int64_t position = 0;
    bool queued = false;
    bool has_sources = false;
    std::vector<kernels::Source> sources;
    std::vector<int64_t> touched_rows;
    std::vector<int64_t> stored_rows;  // For a hashed table.
    std::vector<double> counts_before;
  };
  struct Slice {
    int block;
    bool ends_pass;
  };

  const BlockPass* PassOf(int block) const;
  bool IsInLastPass(int block) const;
  bool PartsAreClosed() const;
  absl::Status EnterStage();
  void EndStage();
  void RewindSkippedBlocks();
  void CollectSources(int block, const kernels::Kernel& kernel);
  // Returns whether the block has more that could be done now.
  bool AddTask(int block, int64_t& budget);
  absl::Status NonFiniteGradientError(int block) const;
  absl::Status NonFiniteUpdateError(int block, int operand) const;

  const Shard& shard_;
  const int64_t slice_elements_;

  State state_ = State::kIdle;
  std::vector<const Contribution*> parts_;
  std::vector<double> weights_;
  int stage_ = 0;
  bool stage_entered_ = false;
  int unfinished_blocks_ = 0;  // In this stage.
  std::vector<Progress> progress_;
  std::vector<int> queue_;
  std::vector<kernels::ExactSum> sums_;
  absl::Status failure_;  // Set if a hashed table could not grow.

  // These are members so that a steady step allocates nothing.
  std::vector<kernels::Task> tasks_;
  std::vector<Slice> slices_;
  RowUnion row_union_;
  std::vector<double> own_totals_;
};

}  // namespace blockmap::update
