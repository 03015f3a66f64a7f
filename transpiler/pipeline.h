// From a one-process program to a plan, in memory.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/transpile.h"
#include "plan/plan.h"
#include "transpiler/planning/layout.h"

namespace blockmap {

// The plan is stamped, is not yet verified and has no source. Writes nothing but the dumps that
// `options` asks for.
absl::StatusOr<Plan> MakePlan(Program main, Program startup, const TranspileOptions& options);

// What a plan is made from that TranspileOptions can only name, or not hold at all.
struct PlanInputs {
  std::vector<std::string> pservers;  // In place of the options' own, unless this is empty.
  std::string table_config;           // The text of the file, which is not read again.
  Precedent precedent;
};
absl::StatusOr<Plan> MakePlan(Program main, Program startup, const TranspileOptions& options,
                              const PlanInputs& inputs);

// Runs the verifier on a plan that MakePlan returned. A fault is ours, so the failure is kInternal.
absl::Status CheckOwnPlan(const Plan& plan);

}  // namespace blockmap
