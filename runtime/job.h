// A job's options, checked against its plan.
#pragma once

#include "absl/status/statusor.h"
#include "blockmap/client.h"

namespace blockmap {

// The plan's map, with the endpoints and the trainer count of `options` where it gives them.
absl::StatusOr<BlockMap> ReadJobMap(const JobOptions& options);

}  // namespace blockmap
