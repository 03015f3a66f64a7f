// The epoch that a supervised job is in, as its coordinator has reported it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/event.h"
#include "blockmap/block_map.h"

namespace blockmap::launcher {

struct JobEpoch {
  int64_t number = 0;
  BlockMap map;  // The plan's, in which absent pservers still own blocks.
  std::vector<bool> is_present;
  int coordinator = 0;
};

// Absent if the event is not a whole kEpoch. `coordinator` is the pserver that sent it.
std::optional<JobEpoch> ParseEpoch(const Event& event, int coordinator);

}  // namespace blockmap::launcher
