// Decides what to run next. No files, processes or clocks: the same trials give the same answer,
// which is also all that resuming needs.
#pragma once

#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "launcher/tuner/problem.h"
#include "launcher/tuner/trial.h"

namespace blockmap::tuner {

// The leader's run, which a newcomer must keep up with.
struct Pace {
  Direction direction = Direction::kMaximize;
  double metric = 0;
  std::vector<double> curve;
  double margin = 0;  // As a share of the metric.
};

// Whether a trial that has logged `values` so far is clearly worse than the leader was at that
// point, so that a slow start counts against neither.
bool FallsBehind(const Pace& pace, std::span<const double> values);

enum class Purpose { kExplore, kRepeat, kNeighbour };

struct Pick {
  Setting setting = 0;
  Purpose purpose = Purpose::kExplore;
  std::optional<Pace> pace;  // Without one, the trial runs to its end.
};

enum class End { kSettled, kTrialLimit, kTimeLimit, kNothingRuns };

std::variant<Pick, End> NextStep(const Problem& problem, std::span<const Trial> trials);

}  // namespace blockmap::tuner
