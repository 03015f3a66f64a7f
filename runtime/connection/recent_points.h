// The states from which another process could take one trainer's place. The trainer and the
// coordinator both keep them, since either may be the one that is lost.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/wire/message.h"

namespace blockmap::connection {

template <typename State>
class RecentPoints {
 public:
  struct Point {
    wire::ResumePoint where;
    State state;
  };

  // A step that is under way may or may not be applied, so the point before this one stays.
  void Add(Point point) {
    std::erase_if(kept_,
                  [&](const Point& each) { return each.where.steps() != point.where.steps() - 1; });
    kept_.push_back(std::move(point));
  }
  // A write to the blocks cannot be taken back, so no point before one is of use.
  void Forget() { kept_.clear(); }

  const Point* Find(int64_t steps) const {
    const auto found =
        std::ranges::find_if(kept_, [&](const Point& each) { return each.where.steps() == steps; });
    return found != kept_.end() ? &*found : nullptr;
  }
  const std::vector<Point>& all() const { return kept_; }  // The latest is last.

 private:
  std::vector<Point> kept_;
};

}  // namespace blockmap::connection
