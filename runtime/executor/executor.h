// Runs Paddle's ops on whole tensors: a trainer's forward and backward passes, initializers, and a
// pserver's schedules.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "plan/program/program.h"
#include "runtime/executor/tensor.h"

namespace blockmap {

// An op with its tensors looked up and its attributes decoded. It needs the scope to live, and not
// the program. It allocates only when a tensor grows.
using BoundOp = std::function<absl::Status()>;

// `seed` stands in for an op's own seed of 0. Sub-blocks are bound with their op.
absl::StatusOr<BoundOp> BindOp(const Program& program, const Op& op, uint64_t seed, Scope& scope);

// Random ops draw by this number, which is 0 until it is set, and not by how often they have run.
// So a resumed job draws what an unbroken one would.
Tensor& StepNumberIn(Scope& scope);

// Adds the types of `op` and of the ops in its sub-blocks that the executor lacks.
void AddMissingOps(const Program& program, const Op& op, std::set<std::string>& missing);

}  // namespace blockmap
