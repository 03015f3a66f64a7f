// Tells a job that was started again with another map from processes that disagree on their map.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "transpiler/report/log_epochs.h"

namespace blockmap {

// The maps with which the job was started, in order and without repeats. Empty unless every process
// started with those that have a place for it, in that order.
// `pserver_counts` has an entry for each map. A map with 0 is not whole, and is passed over.
std::vector<size_t> MapsOfStarts(const std::vector<RoleLines>& roles,
                                 const std::vector<int64_t>& pserver_counts);

}  // namespace blockmap
