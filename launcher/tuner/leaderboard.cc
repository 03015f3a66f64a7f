#include "launcher/tuner/leaderboard.h"

#include <algorithm>
#include <cmath>

#include "launcher/tuner/metric.h"
#include "launcher/tuner/pruning.h"

namespace blockmap::tuner {
namespace {

// Counts as one repetition, so that there is an estimate before any, and two lucky twins do not
// pass for an exact clock.
constexpr double kAssumedNoise = 0.04;
constexpr double kStandardErrors = 2;

// Speeds multiply, so they are compared by their logarithms. A metric that reaches zero has none.
class Scale {
 public:
  Scale(Direction direction, std::span<const Trial> trials)
      : sign_(direction == Direction::kMaximize ? 1 : -1) {
    for (const Trial& trial : trials) {
      if (!trial.metric) continue;
      is_positive_ = is_positive_ && *trial.metric > 0;
      largest_ = std::max(largest_, std::abs(*trial.metric));
    }
  }

  double Score(double metric) const {
    if (is_positive_) return sign_ * std::log(metric);
    return largest_ == 0 ? 0 : sign_ * metric / largest_;
  }

  // How much of the metric a small step of the score is.
  double Slope(double metric) const { return is_positive_ ? metric : largest_; }

 private:
  double sign_;
  bool is_positive_ = true;
  double largest_ = 0;
};

Verdict VerdictOf(const Trial& trial, const Rules& rules) {
  if (trial.has_failed()) return Verdict::kFailed;
  if (trial.outcome == Outcome::kOutOfMemory) return Verdict::kTooBig;
  if (rules.limit_bytes && trial.peak_bytes >= *rules.limit_bytes) return Verdict::kTooBig;
  return trial.outcome == Outcome::kDropped ? Verdict::kDropped : Verdict::kFits;
}

void Absorb(const Trial& trial, const Rules& rules, SettingResult& result) {
  result.verdict = std::max(result.verdict, VerdictOf(trial, rules));
  ++result.trials;
  if (trial.peak_bytes > result.peak_bytes) {
    result.peak_bytes = trial.peak_bytes;
    result.peak_is_pservers = trial.peak_is_pservers;
  }
  if (trial.metric) result.metric = trial.metric;
  if (trial.outcome == Outcome::kMeasured) {
    ++result.measurements;
    result.curve = trial.curve;
  }
}

double Noise(const std::vector<std::vector<double>>& measured, const Scale& scale) {
  double squares = kAssumedNoise * kAssumedNoise;
  double repetitions = 1;
  for (const std::vector<double>& metrics : measured) {
    if (metrics.size() < 2) continue;
    double mean = 0;
    for (const double metric : metrics) mean += scale.Score(metric) / std::ssize(metrics);
    for (const double metric : metrics) squares += std::pow(scale.Score(metric) - mean, 2);
    repetitions += std::ssize(metrics) - 1;
  }
  return std::sqrt(squares / repetitions);
}

}  // namespace

const char* VerdictText(Verdict verdict) {
  switch (verdict) {
    case Verdict::kOpen:
      return "not tried";
    case Verdict::kDropped:
      return "dropped early";
    case Verdict::kFits:
      return "measured";
    case Verdict::kTooBig:
      return "too big";
    case Verdict::kFailed:
      return "failed or hung";
    case Verdict::kSamePlan:
      return "with the plan of another";
    case Verdict::kPlanTooBig:
      return "too big by the plan's estimate";
    case Verdict::kNeedsMoreMemory:
      return "hungrier than one too big";
    case Verdict::kListedLater:
      return "pruned by an earlier value";
  }
  return "";
}

bool Leaderboard::TiesWithLeader(Setting setting) const {
  const SettingResult& best = settings[ranking[0]];
  const SettingResult& other = settings[setting];
  return best.score - other.score <
         kStandardErrors * noise * std::sqrt(1.0 / best.measurements + 1.0 / other.measurements);
}

std::optional<Setting> SettingOf(const Problem& problem, const Trial& trial) {
  const std::optional<int64_t>& limit = problem.rules.limit_bytes;
  if (trial.killed_above_bytes > 0 && (!limit || *limit > trial.killed_above_bytes)) {
    return std::nullopt;
  }
  const std::optional<Setting> setting = problem.space.Find(trial.values);
  return setting ? std::optional(problem.forecasts[*setting].same_as) : std::nullopt;
}

Leaderboard Rank(const Problem& problem, std::span<const Trial> trials) {
  Leaderboard leaderboard = {.settings = std::vector<SettingResult>(problem.space.size())};
  std::vector<std::vector<double>> measured(problem.space.size());
  for (const Trial& trial : trials) {
    const std::optional<Setting> setting = SettingOf(problem, trial);
    if (!setting) continue;
    Absorb(trial, problem.rules, leaderboard.settings[*setting]);
    if (trial.outcome == Outcome::kMeasured) measured[*setting].push_back(trial.metric.value());
  }
  const Scale scale(problem.rules.direction, trials);
  for (Setting setting = 0; setting < problem.space.size(); ++setting) {
    SettingResult& result = leaderboard.settings[setting];
    if (!measured[setting].empty()) result.metric = Median(measured[setting]);
    if (result.metric) result.score = scale.Score(*result.metric);
    if (result.verdict == Verdict::kFits) leaderboard.ranking.push_back(setting);
  }
  std::ranges::stable_sort(leaderboard.ranking, [&](Setting a, Setting b) {
    const SettingResult& first = leaderboard.settings[a];
    const SettingResult& second = leaderboard.settings[b];
    return std::pair(-first.score, first.peak_bytes) < std::pair(-second.score, second.peak_bytes);
  });
  leaderboard.noise = Noise(measured, scale);
  for (SettingResult& result : leaderboard.settings) {
    if (result.measurements == 0 || !result.metric) continue;
    result.margin = kStandardErrors * leaderboard.noise * scale.Slope(*result.metric) /
                    std::sqrt(result.measurements);
  }
  Prune(problem, leaderboard.settings);
  return leaderboard;
}

}  // namespace blockmap::tuner
