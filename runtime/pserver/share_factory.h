// Makes a pserver's shares from its options: the first of a job, and those that migrations fill.
#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "runtime/pserver/plan_receiver.h"
#include "runtime/pserver/pserver.h"
#include "runtime/pserver/share.h"

namespace blockmap::pserver {

bool Saves(const CheckpointOptions& options, const BlockMap& map);
int ThreadsOf(const PserverOptions& options);

// With its values, unless a checkpoint is to give them. `job` is as in the charter.
absl::StatusOr<std::pair<Charter, std::unique_ptr<Share>>> MakeFirstShare(
    const PserverOptions& options, PserverPlan plan, int job, Reporter& reporter);

// A ShareMaker. It refuses a share that does not fit beside what the process has now.
absl::StatusOr<std::unique_ptr<Share>> MakeEmptyShare(const PserverOptions& options, BlockMap map,
                                                      const Charter& charter, bool is_resize,
                                                      Reporter& reporter);

}  // namespace blockmap::pserver
