// How a pserver that was started without a plan gets one from trainer 0. Until then it turns every
// other call away, and those callers keep trying.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "base/reporter.h"
#include "blockmap/client.h"
#include "plan/plan.h"

namespace blockmap::pserver {

struct PserverPlan {
  BlockMap map;  // With the sender's endpoints and trainer count.
  ProgramPair programs;
};

// Listens on `endpoint` until a plan for pserver `index` has come, or the connect timeout is over.
absl::StatusOr<PserverPlan> AwaitPlan(const JobOptions& job, int index, const std::string& endpoint,
                                      Reporter& reporter);

}  // namespace blockmap::pserver
