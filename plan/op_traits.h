// What the transpiler knows about individual ops. Everything else it learns from data flow.
#pragma once

#include "base/one_of.h"
#include "plan/program/program.h"

namespace blockmap {

enum class OpAction {
  kPerElement,  // An output element depends only on the same element of the inputs, and on scalars.
  kFill,        // Fills a tensor of its `shape` attribute with constants.
  kRandomFill,  // Likewise, with independent random numbers.
  kReduces,     // Needs a sum over a whole tensor.
  kUnknown,
};

// The one table that says which ops of an update or a startup program can run block by block.
OpAction ActionOf(const Op& op);

// Has inputs `Param` and `Grad`.
bool IsOptimizer(const Op& op);
bool IsPserverTransfer(const Op& op);
bool IsLookup(const Op& op);
bool IsLookupGradient(const Op& op);

// Paddle's `op_role`, which is a hint: early programs have none, and ops that users add to an
// update have the forward role.
enum class Role { kAbsent, kForward, kBackward, kUpdate };
Role RoleOf(const Op& op);
bool HasLossRole(const Op& op);
Attr BackwardRole(bool is_of_loss);

// Whether Paddle 2.0 or later wrote the program.
bool IsFromPaddle2OrLater(const Program& program);

inline constexpr absl::string_view kGradientSuffix = "@GRAD";

}  // namespace blockmap
