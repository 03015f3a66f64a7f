// A plan on disk. docs/verify.md says what a writer guarantees. Everything here may be called from
// several threads and processes at once.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "plan/plan.h"
#include "plan/plan_lock.h"

namespace blockmap {

// Writes a stamped plan to `folder`, and lists its files and checksums in `plan.map`. A
// plan that is there already is replaced whole or not at all. No other file is touched, and one
// that has a name which the plan needs is bad input. So is a folder whose plan a job holds with a
// PlanLock, unless that plan has the same bytes, and then it stays as it is.
absl::Status WritePlan(Plan& plan, const std::filesystem::path& folder);

// The same, but calls `approve` once the files are staged, and changes nothing if that fails.
absl::Status WritePlanIf(absl::FunctionRef<absl::Status()> approve, Plan& plan,
                         const std::filesystem::path& folder);

// Writes the plan of a job that is about to start, and locks it for that job.
absl::StatusOr<PlanLock> WritePlanForJob(Plan& plan, const std::filesystem::path& folder);

// Reads the map, every program and the source, with checksums and stamps checked.
absl::StatusOr<Plan> ReadPlan(const std::filesystem::path& folder);

// Reads one program of the plan that `map` describes, such as "pserver_0_startup", likewise.
absl::StatusOr<Program> ReadPlanProgram(const std::filesystem::path& folder, const BlockMap& map,
                                        absl::string_view stem);

// Reads the source of the plan that `map` describes, likewise. Empty if the plan keeps none.
absl::StatusOr<std::string> ReadPlanSource(const std::filesystem::path& folder,
                                           const BlockMap& map);

struct SurveyedPlan {
  Plan plan;                        // Complete only if there is no damage.
  std::vector<std::string> damage;  // A sentence for each missing, damaged or foreign file.
};

// Reads all that can be read, and also looks at the table and for programs left from other plans.
// Fails only if the folder holds no plan, or one of a newer format.
absl::StatusOr<SurveyedPlan> SurveyPlan(const std::filesystem::path& folder);

}  // namespace blockmap
