#pragma once

#include "absl/status/status.h"
#include "blockmap/client.h"

namespace blockmap::client {

// Gives a pserver that was started without a plan the map and its own programs. `map` is the job's.
absl::Status SendPlan(const JobOptions& job, const BlockMap& map, int pserver,
                      std::optional<uint64_t> default_seed);

}  // namespace blockmap::client
