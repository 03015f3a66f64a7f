// Gives the plan of a launched job the replicas that it was asked for, on the hosts that it has.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "plan/plan.h"

namespace blockmap::launcher {

// Plans again if `replicas` is not the plan's count.
absl::Status SetReplicas(Plan& plan, int64_t replicas);

// For a plan that has been bound to its endpoints. One that was made from a count knows only one
// host, so it is planned again if the owners of a block could be on more hosts than they are.
absl::Status SeparateReplicas(Plan& plan);

}  // namespace blockmap::launcher
