// Refuses a native plan that its pservers would refuse when the job starts.
#pragma once

#include "absl/status/status.h"
#include "plan/plan.h"

namespace blockmap {

absl::Status CheckPserversCanRun(const Plan& plan);

}  // namespace blockmap
