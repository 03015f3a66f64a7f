// How a pserver that was started without a plan gets one from trainer 0. Until then it turns every
// other call away, and those callers keep trying.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/reporter.h"
#include "blockmap/client.h"
#include "plan/plan.h"
#include "runtime/transport/job_sequence.h"

namespace blockmap::pserver {

struct PserverPlan {
  BlockMap map;  // With the sender's endpoints and trainer count.
  ProgramPair programs;
  std::optional<uint64_t> default_seed;
  std::string source;
};

// Listens on `endpoint` until a plan for pserver `index` has come. For the first job it fails once
// the connect timeout is over. For a later one it gives nothing once the script has ended.
absl::StatusOr<std::optional<PserverPlan>> AwaitPlan(const JobOptions& job, int index,
                                                     const std::string& endpoint,
                                                     transport::JobSequence& jobs,
                                                     Reporter& reporter);

}  // namespace blockmap::pserver
