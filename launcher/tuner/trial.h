// What one short run of a setting showed.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "launcher/tuner/space.h"

namespace blockmap::tuner {

enum class Outcome { kMeasured, kDropped, kOutOfMemory, kFailed, kTimedOut };

// As the state file spells them, in the order of Outcome.
inline constexpr std::array kOutcomeNames = {"measured", "dropped", "out of memory", "failed",
                                             "timed out"};

struct Trial {
  int id = 0;  // From 1. It names the folder of its logs.
  Values values;
  Outcome outcome = Outcome::kFailed;
  std::optional<double> metric;  // Of a measured or a dropped trial.
  std::vector<double> curve;     // See MetricCurve.
  int64_t peak_bytes = 0;        // Of the hungriest process; 0 if unknown.
  bool peak_is_pservers = false;
  int64_t killed_above_bytes = 0;  // The cap, if that is what ended it.
  double seconds = 0;
  std::string error;

  const char* outcome_name() const { return kOutcomeNames[static_cast<size_t>(outcome)]; }
  bool has_failed() const { return outcome == Outcome::kFailed || outcome == Outcome::kTimedOut; }
  bool operator==(const Trial&) const = default;
};

}  // namespace blockmap::tuner
