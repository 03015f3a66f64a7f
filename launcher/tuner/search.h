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
struct Baseline {
  Direction direction = Direction::kMaximize;
  double metric = 0;
  std::vector<double> curve;
  double margin = 0;  // As a share of the metric.
};

// Whether a trial that has logged `values` so far is clearly worse than the leader was at that
// point, so that a slow start counts against neither.
bool FallsBehind(const Baseline& baseline, std::span<const double> values);

enum class Purpose { kExplore, kRepeat, kNeighbour };

struct Candidate {
  Setting setting = 0;
  Purpose purpose = Purpose::kExplore;
  std::optional<Baseline> baseline;  // Without one, the trial runs to its end.
};

enum class End { kSettled, kTrialLimit, kTimeLimit, kNothingRuns };

std::variant<Candidate, End> NextStep(const Problem& problem, std::span<const Trial> trials);

}  // namespace blockmap::tuner
