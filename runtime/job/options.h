// A job's options, checked against its plan.
#pragma once

#include "absl/status/statusor.h"
#include "blockmap/client.h"

namespace blockmap {

// The plan's map, with the endpoints and the trainer count of `options` where it gives them.
absl::StatusOr<BlockMap> ReadJobMap(const JobOptions& options);
absl::StatusOr<BlockMap> MapOfJob(BlockMap map, const JobOptions& options);

absl::Status CheckRank(const BlockMap& map, int rank);

// A table that is trained and that no trainer holds, so that only a checkpoint keeps it. Null if
// the plan has none.
const Variable* FindPserverOnlyTable(const BlockMap& map);

// By pserver: whether trainers send it their steps. One without blocks only waits for the job's
// end, except that a pserver which may coordinate always counts the steps.
std::vector<bool> PserversThatTakeSteps(const BlockMap& map);

// The most that a trainer may put in a checkpoint: what the plan has it keep, and some of its own.
struct StateLimits {
  int64_t bytes = int64_t{64} << 20;
  int64_t header_bytes = int64_t{512} << 10;  // Parsed, it may take many times as much.
};
StateLimits StateLimitsOf(const BlockMap& map);

}  // namespace blockmap
