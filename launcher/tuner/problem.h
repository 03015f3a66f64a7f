// All that the search needs to know, besides the trials so far.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "launcher/tuner/space.h"

namespace blockmap::tuner {

enum class Direction { kMaximize, kMinimize };

inline bool IsBetter(Direction direction, double metric, double other) {
  return direction == Direction::kMaximize ? metric > other : metric < other;
}

struct Rules {
  Direction direction = Direction::kMaximize;
  bool is_grid = false;
  bool drops_early = true;
  std::optional<int64_t> limit_bytes;  // A winner's peak is strictly below it.
  int max_trials = 100;
  std::optional<double> max_seconds;  // Of all trials together.
};

// What is known of a setting before it has run.
struct Forecast {
  Setting same_as = 0;        // The first setting with the same plan and parameters; often itself.
  int64_t pserver_bytes = 0;  // The plan's estimate for its fullest pserver; 0 without a plan.
};

struct Problem {
  Space space;
  Rules rules;
  std::vector<Forecast> forecasts;  // By setting.
};

}  // namespace blockmap::tuner
