#include "launcher/tuner/search.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>

#include "launcher/tuner/leaderboard.h"
#include "launcher/tuner/metric.h"
#include "launcher/tuner/surrogate.h"

namespace blockmap::tuner {
namespace {

// A setting is worth a trial while its guess plus so many deviations beats the leader by kGain.
constexpr double kOptimism = 2;
constexpr double kGain = 0.02;
// Until so many settings have a metric, their spread says too little to call any other hopeless.
constexpr int kMinExploratoryTrials = 8;
constexpr double kMinSpread = 0.1;
// The surrogate's cost grows with the square of this, for every setting.
constexpr size_t kMaxObservations = 128;
constexpr int kMaxMeasurements = 3;
constexpr int kMaxRivals = 3;
constexpr double kMinDropMargin = 0.1;
// The last part of a limit goes to repeats, so that a lucky trial does not win for lack of time.
constexpr double kExploringShare = 0.8;
// So many failures without one metric mean a broken command rather than bad settings.
constexpr int kMaxFailuresAtStart = 5;

class Race {
 public:
  Race(const Problem& problem, std::span<const Trial> trials)
      : problem_(problem), space_(problem.space), leaderboard_(Rank(problem, trials)) {}

  std::optional<Candidate> NextInGrid() const {
    for (Setting setting = 0; setting < space_.size(); ++setting) {
      if (IsOpen(setting)) return Candidate{setting, Purpose::kExplore};
    }
    return std::nullopt;
  }

  // The open setting with the best hopes, unless even those fall short of the leader.
  std::optional<Candidate> Explore() const {
    const std::vector<Observation> scores = Scores();
    const Surrogate score(space_, scores, Prior(scores));
    const Surrogate trouble(space_, Troubles(), {.mean = 0, .deviation = 1});
    const bool is_exploring = !leaderboard_.leader() || std::ssize(scores) < kMinExploratoryTrials;
    const double bar = leaderboard_.leader() ? Leader().score + kGain : 0;
    std::optional<Setting> best;
    std::pair<bool, double> best_hope;
    for (Setting setting = 0; setting < space_.size(); ++setting) {
      if (!IsOpen(setting)) continue;
      const Prediction guess = score.At(setting);
      const double risk = trouble.At(setting).mean;
      const double hope = guess.mean + kOptimism * guess.deviation;
      const bool may_run = risk < 0.5;
      if (!is_exploring && (!may_run || hope <= bar)) continue;
      // While nothing runs, the best hope is in being unlike what has failed.
      const std::pair rank(may_run, leaderboard_.leader() ? hope : -risk);
      if (best && rank <= best_hope) continue;
      best = setting;
      best_hope = rank;
    }
    if (!best) return std::nullopt;
    return Candidate{*best, Purpose::kExplore, LeadersPace()};
  }

  // Measures the leader twice, and then it and its closest rivals until noise cannot explain the
  // gap between them.
  std::optional<Candidate> Repeat() const {
    std::vector<Setting> field;
    for (Setting setting = 0; setting < space_.size(); ++setting) {
      const Verdict verdict = At(setting).verdict;
      const bool competes = verdict == Verdict::kFits || verdict == Verdict::kDropped;
      if (competes && setting != leaderboard_.leader()) field.push_back(setting);
    }
    std::ranges::stable_sort(field, std::greater(), [&](Setting s) { return At(s).score; });
    field.resize(std::min<size_t>(field.size(), kMaxRivals));
    if (!leaderboard_.leader()) {
      // The leader that they were dropped for has failed since.
      return field.empty() ? std::nullopt : std::optional(Candidate{field[0], Purpose::kRepeat});
    }
    const Candidate leader = {*leaderboard_.leader(), Purpose::kRepeat};
    if (Leader().measurements < 2) return leader;
    for (const Setting setting : field) {
      const SettingResult& rival = At(setting);
      const double doubt = leaderboard_.noise * std::sqrt(1.0 / Leader().measurements +
                                                          1.0 / std::max(rival.measurements, 1));
      if (rival.score + kOptimism * doubt <= Leader().score + kGain) continue;
      if (rival.measurements < std::min(Leader().measurements + 1, kMaxMeasurements)) {
        return Candidate{setting, Purpose::kRepeat};
      }
      if (Leader().measurements < kMaxMeasurements) return leader;
    }
    return std::nullopt;
  }

  // The surrogate can be wrong, so no leader wins before every single step from it has been tried.
  std::optional<Candidate> Neighbour() const {
    if (!leaderboard_.leader()) return std::nullopt;
    for (int d = 0; d < space_.dimension_count(); ++d) {
      for (const Setting setting : Neighbours(*leaderboard_.leader(), d)) {
        if (IsOpen(setting)) return Candidate{setting, Purpose::kNeighbour, LeadersPace()};
      }
    }
    return std::nullopt;
  }

 private:
  const SettingResult& At(Setting setting) const { return leaderboard_.settings[setting]; }
  const SettingResult& Leader() const { return At(leaderboard_.ranking[0]); }
  bool IsOpen(Setting setting) const { return At(setting).verdict == Verdict::kOpen; }

  // The next plan or value to each side, or all others where there are no sides.
  std::vector<Setting> Neighbours(Setting centre, int d) const {
    const Dimension& dimension = space_.dimensions()[d];
    const int count = static_cast<int>(dimension.values.size());
    std::vector<Setting> line(count);
    for (int choice = 0; choice < count; ++choice) {
      line[dimension.is_ordered() ? dimension.ranks[choice] : choice] =
          problem_.forecasts[space_.With(centre, d, choice)].same_as;
    }
    if (!dimension.is_ordered()) return line;
    line.erase(std::unique(line.begin(), line.end()), line.end());
    const auto place = std::ranges::find(line, centre);
    return {place == line.begin() ? place : place - 1,
            place + 1 == line.end() ? line.end() : place + 2};
  }

  std::optional<Baseline> LeadersPace() const {
    if (!problem_.rules.drops_early || !leaderboard_.leader()) return std::nullopt;
    const Direction direction = problem_.rules.direction;
    // Scores are logarithms, and a margin of the whole metric would never drop a speed.
    const double worse = direction == Direction::kMaximize ? -1 : 1;
    const double doubt = std::abs(std::expm1(2 * worse * leaderboard_.noise));
    return Baseline{direction, Leader().metric.value(), Leader().curve,
                    std::max(kMinDropMargin, doubt)};
  }

  std::vector<Observation> Scores() const {
    std::vector<Observation> scores;
    for (Setting setting = 0; setting < space_.size(); ++setting) {
      const SettingResult& result = At(setting);
      if (!result.metric) continue;
      // A dropped trial counts as half a measurement.
      const double weight = std::max<double>(result.measurements, 0.5);
      scores.push_back({setting, result.score, leaderboard_.noise / std::sqrt(weight)});
    }
    std::ranges::stable_sort(scores, std::greater(), &Observation::value);
    return Thinned(scores);
  }

  // 1 for each setting that failed or was too big, and 0 for each that ran. This is a model of its
  // own, since the best setting often lies right at that edge.
  std::vector<Observation> Troubles() const {
    std::vector<Observation> troubles;
    for (Setting setting = 0; setting < space_.size(); ++setting) {
      const SettingResult& result = At(setting);
      if (result.trials == 0) continue;
      const bool is_trouble = result.lacks_memory() || result.verdict == Verdict::kFailed;
      troubles.push_back({setting, is_trouble ? 1.0 : 0.0, 0.5});
    }
    return Thinned(troubles);
  }

  static std::vector<Observation> Thinned(const std::vector<Observation>& all) {
    std::vector<Observation> kept(std::min(all.size(), kMaxObservations));
    for (size_t i = 0; i < kept.size(); ++i) kept[i] = all[i * all.size() / kept.size()];
    return kept;
  }

  static Prediction Prior(const std::vector<Observation>& scores) {
    Prediction prior;
    for (const Observation& score : scores) prior.mean += score.value / std::ssize(scores);
    double variance = kMinSpread * kMinSpread;
    for (const Observation& score : scores) {
      variance += std::pow(score.value - prior.mean, 2) / std::ssize(scores);
    }
    prior.deviation = std::sqrt(variance);
    return prior;
  }

  const Problem& problem_;
  const Space& space_;
  Leaderboard leaderboard_;
};

}  // namespace

bool FallsBehind(const Baseline& baseline, std::span<const double> values) {
  if (values.size() < kFirstCurvePoint || !Summary(values)) return false;
  // Its own figure is one of its better ones, so that a stall of the machine does not drop it.
  std::vector<double> later(values.begin() + std::ssize(values) / 2, values.end());
  std::ranges::sort(later, [&](double a, double b) { return IsBetter(baseline.direction, a, b); });
  const double own = later[later.size() / 4];
  const size_t point = std::bit_width(values.size() / kFirstCurvePoint) - 1;
  const double then = point < baseline.curve.size() ? baseline.curve[point] : baseline.metric;
  return std::ranges::all_of(std::array{then, baseline.metric}, [&](double leaders) {
    return IsBetter(baseline.direction, leaders, own) &&
           std::abs(leaders - own) > baseline.margin * std::abs(leaders);
  });
}

std::variant<Candidate, End> NextStep(const Problem& problem, std::span<const Trial> trials) {
  const Rules& rules = problem.rules;
  double seconds = 0;
  for (const Trial& trial : trials) seconds += trial.seconds;
  const double trials_spent = static_cast<double>(trials.size()) / rules.max_trials;
  const double time_spent = rules.max_seconds ? seconds / *rules.max_seconds : 0;

  const Race race(problem, trials);
  std::optional<Candidate> candidate;
  if (rules.is_grid) {
    candidate = race.NextInGrid();
  } else {
    if (std::ssize(trials) >= kMaxFailuresAtStart &&
        std::ranges::all_of(trials, &Trial::has_failed)) {
      return End::kNothingRuns;
    }
    if (std::max(trials_spent, time_spent) >= kExploringShare) candidate = race.Repeat();
    if (!candidate) candidate = race.Explore();
    if (!candidate) candidate = race.Repeat();
    if (!candidate) candidate = race.Neighbour();
  }
  if (!candidate) return End::kSettled;
  if (trials_spent >= 1) return End::kTrialLimit;
  if (time_spent >= 1) return End::kTimeLimit;
  return *candidate;
}

}  // namespace blockmap::tuner
