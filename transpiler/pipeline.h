// From a one-process program to a plan, in memory.
#pragma once

#include "absl/status/statusor.h"
#include "blockmap/transpile.h"
#include "plan/plan.h"

namespace blockmap {

// The plan is stamped and not yet verified. Writes nothing but the dumps that `options` asks for.
absl::StatusOr<Plan> MakePlan(Program main, Program startup, const TranspileOptions& options);

// Runs the verifier on a plan that MakePlan returned. A fault is ours, so the failure is kInternal.
absl::Status CheckOwnPlan(const Plan& plan);

}  // namespace blockmap
