#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "plan/plan.h"

namespace blockmap {

// Refuses a count that the plan cannot serve. With more trainers a pserver needs more memory.
absl::Status BindCounts(BlockMap& map, int pservers, int trainers);

// Gives the plan other endpoints and another trainer count. Its fingerprint stays.
absl::Status BindPlan(Plan& plan, const std::vector<std::string>& pservers, int trainers);

}  // namespace blockmap
