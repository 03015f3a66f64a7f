#include "runtime/trainer/replica.h"

#include <numeric>

#include "absl/algorithm/container.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/plan.h"
#include "plan/random.h"
#include "runtime/executor/elements.h"
#include "runtime/executor/executor.h"

namespace blockmap {

absl::StatusOr<std::unique_ptr<Replica>> Replica::Bind(const TrainerPrograms& programs,
                                                       uint64_t seed, int rank) {
  auto replica = std::make_unique<Replica>();
  const BlockMap& map = programs.map;
  const uint64_t own_seed = RandomBits(seed, rank);
  ASSIGN_OR_RETURN(replica->startup_, replica->BindPass(map, programs.startup, seed, false));
  ASSIGN_OR_RETURN(replica->step_, replica->BindPass(map, programs.step, own_seed, true));
  ASSIGN_OR_RETURN(replica->idle_step_,
                   replica->BindPass(map, programs.idle_step, own_seed, false));
  ASSIGN_OR_RETURN(replica->evaluation_,
                   replica->BindPass(map, programs.evaluation, own_seed, false));
  RETURN_IF_ERROR(replica->BindPrefetch(map, programs.prefetch, own_seed));
  for (const Op& op : programs.step.top().ops) {
    if (op.type == kReduceOp) replica->totals_.push_back(&replica->scope_[op.Output("Out")]);
  }
  for (const Program* program : {&programs.startup, &programs.step}) {
    for (const Var& var : program->top().vars) {
      if (var.persistable()) replica->scope_.try_emplace(var.name);
    }
  }
  replica->loss_ = &replica->scope_[map.loss];
  return replica;
}

absl::StatusOr<Replica::Pass> Replica::BindPass(const BlockMap& map, const Program& program,
                                                uint64_t seed, bool is_step) {
  Pass pass;
  // One Pull fetches all parameters. A step that has only remote tables needs it too.
  bool pull_is_due = is_step;
  const std::vector<Op>& ops = program.top().ops;
  for (size_t index = 0; index < ops.size(); ++index) {
    const Op& op = ops[index];
    if (op.type == kPullOp) {
      if (std::exchange(pull_is_due, false))
        pass.emplace_back([this](Client&) { return EndStep(); });
    } else if (IsTransfer(op)) {
      ASSIGN_OR_RETURN(pass.emplace_back(), BindTransfer(map, op, samples_, scope_));
      for (const std::string& name : op.Outputs("InverseShare")) {
        const auto var = std::ranges::find(program.top().vars, name, &Var::name);
        if (var == program.top().vars.end() || ElementCount(var->shape()) != 1) {
          return BadInput("the program does not declare ", Quote(name), " as one number");
        }
        scope_[name].Resize(var->dtype(), var->shape());
      }
    } else {
      ASSIGN_OR_RETURN(BoundOp bound, BindOp(program, op, seed, scope_));
      pass.emplace_back([bound = std::move(bound)](Client&) { return bound(); });
    }
    // The rows of all tables travel at once.
    if (op.type == kPullRowsOp && (index + 1 == ops.size() || ops[index + 1].type != op.type)) {
      pass.emplace_back(&Client::Wait);
    }
  }
  if (pull_is_due) pass.emplace_back([this](Client&) { return EndStep(); });
  return pass;
}

absl::Status Replica::BindPrefetch(const BlockMap& map, const Program& program, uint64_t seed) {
  for (const Op& op : program.top().ops) {
    if (IsTransfer(op)) {
      ASSIGN_OR_RETURN(prefetch_.emplace_back(),
                       BindTransfer(map, op, samples_, next_scope_, /*is_ahead=*/true));
    } else {
      ASSIGN_OR_RETURN(BoundOp bound, BindOp(program, op, seed, next_scope_));
      prefetch_.emplace_back([bound = std::move(bound)](Client&) { return bound(); });
    }
  }
  return absl::OkStatus();
}

absl::Status Replica::EndStep() {
  if (before_pull_) RETURN_IF_ERROR(before_pull_());
  RETURN_IF_ERROR(client_->Pull());
  // A fault in the next batch is for its own step to report, and the job's failure for Wait.
  if (with_prefetch_) Run(prefetch_).IgnoreError();
  return client_->Wait();
}

absl::Status Replica::Run(const Pass& pass) {
  for (const Transfer& action : pass) RETURN_IF_ERROR(action(*client_));
  return absl::OkStatus();
}

absl::Status Replica::Start(Client& client, const TensorFile* initial_values) {
  client_ = &client;
  const std::vector<Variable>& variables = client.map().variables;
  for (int index = 0; index < std::ssize(variables); ++index) {
    const Variable& variable = variables[index];
    if (variable.pull_rows) continue;
    const DataType dtype = DataTypeNamed(variable.dtype).value_or(proto::VarType::RAW);
    // No op of a trainer's program writes a parameter.
    scope_[variable.name].Borrow(const_cast<std::byte*>(client.Parameter(index).data()), dtype,
                                 variable.shape);
    if (!variable.push_rows && !variable.frozen()) {
      scope_[variable.gradient].Borrow(client.Gradient(index).data(), dtype, variable.shape);
    }
  }
  RETURN_IF_ERROR(Run(startup_));
  for (const Persistable& persistable : client.map().persistables) {
    if (!Keeps(persistable)) continue;
    const auto set = [&](DataType dtype, const Shape& shape, std::span<const std::byte> bytes) {
      Tensor& own = scope_[persistable.name];
      own.Resize(dtype, shape);
      absl::c_copy(bytes, own.data<std::byte>());
    };
    const auto& restored = client.restored_state().tensors;
    if (const auto saved = restored.find(persistable.name); saved != restored.end()) {
      set(*DataTypeNamed(saved->second.dtype), saved->second.shape, saved->second.bytes);
    } else if (initial_values != nullptr && initial_values->tensors().contains(persistable.name)) {
      const StoredTensor& given = initial_values->tensors().at(persistable.name);
      set(given.dtype, persistable.shape, given.bytes);
    }
  }
  return absl::OkStatus();
}

bool Replica::Keeps(const Persistable& persistable) const {
  return scope_.contains(persistable.name) && !client_->Find(persistable.name).ok();
}

TrainerState Replica::State() const {
  TrainerState state;
  for (const Persistable& persistable : client_->map().persistables) {
    if (!Keeps(persistable)) continue;
    const Tensor& own = scope_.at(persistable.name);
    // One whose size follows the batch is an output that was made persistable to be fetched.
    if (!own.has_value() || own.is_sparse || !ElementCount(persistable.shape)) continue;
    state.tensors[persistable.name] = {DataTypeName(own.dtype()), own.shape(), own.bytes()};
  }
  return state;
}

absl::Status Replica::Step(int64_t number, int64_t samples, bool with_prefetch) {
  with_prefetch_ = with_prefetch;
  step_number_->set_scalar(static_cast<double>(number));
  samples_ = samples;
  if (samples > 0) {
    for (const Tensor* total : totals_) total->SetToZero();
    RETURN_IF_ERROR(client_->BeginStep(samples));
    return Run(step_);
  }
  RETURN_IF_ERROR(Run(idle_step_));
  // Nobody waits for an async trainer, and its empty push would be a step of the optimizer.
  if (client_->map().mode == Mode::kAsync) return absl::OkStatus();
  RETURN_IF_ERROR(client_->BeginStep(0));
  return EndStep();
}

absl::Status Replica::Evaluate() { return Run(evaluation_); }

double Replica::LossPerSample(int64_t samples) {
  if (samples == 0 || !loss_->has_value()) return 0;
  if (!Convert(*loss_, proto::VarType::FP64, wide_loss_).ok()) return 0;
  const auto* values = wide_loss_.data<double>();
  const double loss = std::accumulate(values, values + loss_->elements(), 0.0);
  const bool is_sum = client_->map().loss_reduction == LossReduction::kSum;
  return is_sum ? loss / static_cast<double>(samples) : loss;
}

}  // namespace blockmap
