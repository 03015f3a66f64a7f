// What a coordinator's process keeps from one epoch to the next. A coordinator in another process
// starts without it, and has only what the trainers hand over.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/connection/recent_broadcasts.h"
#include "runtime/connection/recent_points.h"
#include "runtime/coordinator/trainer_states.h"

namespace blockmap::coordinator {

// A null state stands for the job's start, which has that of its checkpoint if any.
using ResumePoints = connection::RecentPoints<wire::SharedBuffer>;

struct SaveRecord {
  int64_t announced = 0;
  int64_t settled = 0;
  int64_t cancelled = 0;
  absl::Status failure;  // Of the last that was settled.
  std::optional<int64_t> saved_step;
  int64_t step = 0;
  int64_t rewrites = 0;  // At that step.
  bool is_wanted = false;
  bool stop_is_wanted = false;
  std::string stop_reason;
};

struct Records {
  explicit Records(const BlockMap& map) : states(map), points(map.trainers) {}

  TrainerStates states;
  std::vector<ResumePoints> points;  // By rank.
  connection::RecentBroadcasts broadcasts;
  SaveRecord saves;
};

}  // namespace blockmap::coordinator
