// How a pserver that was started without a plan gets one from trainer 0. Until then it turns every
// other call away, and those callers keep trying.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "blockmap/client.h"
#include "plan/plan.h"
#include "runtime/protocol/machine.h"

namespace blockmap::server {

struct PlanShare {
  BlockMap map;  // With the sender's endpoints and trainer count.
  ProgramPair programs;
};

// Listens on `endpoint` until a share for pserver `index` has come, or the connect timeout is over.
absl::StatusOr<PlanShare> AwaitPlan(const JobOptions& job, int index, const std::string& endpoint,
                                    const protocol::Logger& log);

// `map` is that of `job`.
absl::Status SendPlan(const JobOptions& job, const BlockMap& map, int pserver);

}  // namespace blockmap::server
