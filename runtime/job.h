// A job's options, checked against its plan.
#pragma once

#include "absl/status/statusor.h"
#include "blockmap/client.h"

namespace blockmap {

// The plan's map, with the endpoints and the trainer count of `options` where it gives them.
absl::StatusOr<BlockMap> ReadJobMap(const JobOptions& options);

absl::Status CheckRank(const BlockMap& map, int rank);

// The most that a trainer may put in a checkpoint: what the plan has it keep, and some of its own.
int64_t MostStateBytes(const BlockMap& map);

}  // namespace blockmap
