// What a coordinator's process keeps from one epoch to the next. A coordinator in another process
// starts without it, and has only what the trainers hand over.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/connection/recent_broadcasts.h"
#include "runtime/coordinator/trainer_states.h"

namespace blockmap::coordinator {

// The states from which another process could take a trainer's place.
class ResumePoints {
 public:
  struct Point {
    wire::ResumePoint where;
    wire::SharedBuffer state;  // Null for the job's start, which has that of its checkpoint if any.
  };

  explicit ResumePoints(int trainers) : points_(trainers) {}

  // A step that is under way may or may not be applied, so the point before this one stays.
  void Add(int rank, Point point) {
    std::erase_if(points_[rank],
                  [&](const Point& each) { return each.where.steps() != point.where.steps() - 1; });
    points_[rank].push_back(std::move(point));
  }
  void Forget(int rank) { points_[rank].clear(); }
  const Point* Find(int rank, int64_t steps) const {
    for (const Point& point : points_[rank]) {
      if (point.where.steps() == steps) return &point;
    }
    return nullptr;
  }

 private:
  std::vector<std::vector<Point>> points_;  // By rank.
};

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
  ResumePoints points;
  connection::RecentBroadcasts broadcasts;
  SaveRecord saves;
};

}  // namespace blockmap::coordinator
