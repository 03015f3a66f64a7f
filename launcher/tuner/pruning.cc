#include "launcher/tuner/pruning.h"

#include <algorithm>

namespace blockmap::tuner {
namespace {

bool NeedsAtLeastAsMuch(const Problem& problem, Setting setting, Setting too_big,
                        bool pserver_was_too_big) {
  const Space& space = problem.space;
  for (int d = 0; d < space.dimension_count(); ++d) {
    const Dimension& dimension = space.dimensions()[d];
    const int choice = space.Choice(setting, d);
    const int other = space.Choice(too_big, d);
    if (choice == other) continue;
    if (dimension.key == kPservers) {
      // Fewer pservers hold more each, which says nothing of a trainer.
      const bool holds_more =
          dimension.ranks[choice] < dimension.ranks[other] &&
          problem.forecasts[setting].pserver_bytes >= problem.forecasts[too_big].pserver_bytes;
      if (!pserver_was_too_big || !holds_more) return false;
    } else if (!dimension.memory_grows || dimension.ranks[choice] < dimension.ranks[other]) {
      return false;
    }
  }
  return true;
}

bool AnEarlierValueMayRun(const Problem& problem, const std::vector<SettingResult>& settings,
                          Setting setting) {
  const Space& space = problem.space;
  for (int d = 0; d < space.dimension_count(); ++d) {
    if (!space.dimensions()[d].prunes_later) continue;
    for (int choice = 0; choice < space.Choice(setting, d); ++choice) {
      const SettingResult& earlier = settings[space.With(setting, d, choice)];
      if (!earlier.lacks_memory() && earlier.verdict != Verdict::kFailed) return true;
    }
  }
  return false;
}

}  // namespace

void Prune(const Problem& problem, std::vector<SettingResult>& settings) {
  std::vector<Setting> too_big;
  for (Setting setting = 0; setting < problem.space.size(); ++setting) {
    if (settings[setting].verdict == Verdict::kTooBig) too_big.push_back(setting);
  }
  const std::optional<int64_t>& limit = problem.rules.limit_bytes;
  // In ascending order, so that earlier values have their verdicts.
  for (Setting setting = 0; setting < problem.space.size(); ++setting) {
    Verdict& verdict = settings[setting].verdict;
    if (verdict != Verdict::kOpen) continue;
    const Forecast& forecast = problem.forecasts[setting];
    const auto is_outdone = [&](Setting other) {
      return NeedsAtLeastAsMuch(problem, setting, other, settings[other].peak_is_pservers);
    };
    if (forecast.same_as != setting) {
      verdict = Verdict::kSamePlan;
    } else if (limit && forecast.pserver_bytes >= *limit) {
      verdict = Verdict::kPlanTooBig;
    } else if (std::ranges::any_of(too_big, is_outdone)) {
      verdict = Verdict::kNeedsMoreMemory;
    } else if (AnEarlierValueMayRun(problem, settings, setting)) {
      verdict = Verdict::kListedLater;
    }
  }
}

}  // namespace blockmap::tuner
