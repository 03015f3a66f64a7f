// Where each setting stands after the trials so far, and which one leads.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "launcher/tuner/problem.h"
#include "launcher/tuner/trial.h"

namespace blockmap::tuner {

enum class Verdict {
  kOpen,  // Not tried, and nothing speaks against it.
  // Tried. Of several trials, the one that comes last here decides.
  kDropped,
  kFits,
  kTooBig,
  kFailed,
  // Pruned.
  kSamePlan,
  kPlanTooBig,
  kNeedsMoreMemory,  // Than a setting that was too big.
  kListedLater,
};

// "too big", "same plan as another".
const char* VerdictText(Verdict verdict);

struct SettingResult {
  Verdict verdict = Verdict::kOpen;
  int trials = 0;
  int measurements = 0;          // The trials that ran to their end.
  std::optional<double> metric;  // Their median, or else what a dropped trial had shown.
  double score = 0;              // The metric on a scale where more is better and 0.01 is 1%.
  double margin = 0;             // Two standard errors of a measured metric, in its own unit.
  int64_t peak_bytes = 0;
  bool peak_is_pservers = false;
  std::vector<double> curve;  // Of the latest measurement.

  bool lacks_memory() const {
    return verdict == Verdict::kTooBig || verdict == Verdict::kPlanTooBig ||
           verdict == Verdict::kNeedsMoreMemory;
  }
};

struct Leaderboard {
  std::vector<SettingResult> settings;
  std::vector<Setting> ranking;  // Those that fit, best first.
  double noise = 0;              // The standard deviation of one measurement's score.

  std::optional<Setting> leader() const {
    return ranking.empty() ? std::nullopt : std::optional(ranking[0]);
  }
  // Whether noise could explain the gap between the leader and this one, which fits.
  bool TiesWithLeader(Setting setting) const;
};

// Absent for a trial that says nothing now: its values have left the space, or the cap that ended
// it has been raised.
std::optional<Setting> SettingOf(const Problem& problem, const Trial& trial);

Leaderboard Rank(const Problem& problem, std::span<const Trial> trials);

}  // namespace blockmap::tuner
