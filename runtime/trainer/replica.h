// A trainer's copy of the model: its tensors, and its programs bound to them.
#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/executor/executor.h"
#include "runtime/tensors/safetensors.h"
#include "runtime/trainer/programs.h"
#include "runtime/trainer/transfers.h"

namespace blockmap {

class Replica {
 public:
  // Refuses attributes that are not implemented. Every rank starts from the same values, and draws
  // other random numbers in its steps.
  static absl::StatusOr<std::unique_ptr<Replica>> Bind(const TrainerPrograms& programs,
                                                       uint64_t seed, int rank);

  // Makes the client's buffers the parameters and gradients, and initialises what the trainer keeps
  // for itself, or restores it. `initial_values` may be null. The client must outlive every later
  // call.
  absl::Status Start(Client& client, const TensorFile* initial_values);

  // These need the inputs in scope(), unless there are no samples.
  absl::Status Step(int64_t number, int64_t samples, bool with_prefetch = false);
  absl::Status Evaluate();

  // Of the last step or evaluation: for each of its `samples`, even if the program sums them.
  double LossPerSample(int64_t samples);

  // What the trainer keeps for itself. It points into the scope.
  TrainerState State() const;

  // It is called in each step, once all gradients are pushed and before the step can be applied.
  void set_before_pull(std::function<absl::Status()> call) { before_pull_ = std::move(call); }

  Scope& scope() { return scope_; }
  // It has a tensor for each input that ids come from. If those hold the next step's batch when a
  // step is taken `with_prefetch`, that batch's rows come with the step's result.
  Scope& next_inputs() { return next_scope_; }

 private:
  using Pass = std::vector<Transfer>;

  absl::StatusOr<Pass> BindPass(const BlockMap& map, const Program& program, uint64_t seed,
                                bool is_step);
  absl::Status BindPrefetch(const BlockMap& map, const Program& program, uint64_t seed);
  absl::Status Run(const Pass& pass);
  absl::Status EndStep();
  bool Keeps(const Persistable& persistable) const;

  Scope scope_;
  Scope next_scope_;
  Pass prefetch_;
  bool with_prefetch_ = false;
  Pass startup_;
  Pass step_;
  Pass idle_step_;
  Pass evaluation_;
  std::vector<Tensor*> totals_;
  Tensor* step_number_ = &StepNumberIn(scope_);
  const Tensor* loss_ = nullptr;
  Tensor wide_loss_;
  int64_t samples_ = 0;  // Of the step under way.
  Client* client_ = nullptr;
  std::function<absl::Status()> before_pull_;
};

}  // namespace blockmap
