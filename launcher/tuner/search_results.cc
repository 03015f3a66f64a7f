#include "launcher/tuner/search_results.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "launcher/tuner/metric.h"

namespace blockmap::tuner {
namespace {

std::string SettingLine(const SearchResults& results, Setting setting) {
  const SettingResult& result = results.leaderboard.settings[setting];
  return absl::StrCat(results.problem.space.Text(setting), ": ", QuoteIfOdd(results.metric), " ",
                      MetricText(result.metric.value()), " in ",
                      Counted(result.measurements, "trial"), ", peak ",
                      MegabytesText(result.peak_bytes), " MB");
}

std::string FatesLine(const SearchResults& results) {
  std::map<Verdict, int> counts;
  for (const SettingResult& result : results.leaderboard.settings) ++counts[result.verdict];
  std::string fates;
  for (const auto& [verdict, count] : counts) {
    absl::StrAppend(&fates, fates.empty() ? "" : ", ", count, " ", VerdictText(verdict));
  }
  double seconds = 0;
  for (const Trial& trial : results.trials) seconds += trial.seconds;
  return absl::StrFormat("%s in %.1f s. Of %s: %s.", Counted(std::ssize(results.trials), "trial"),
                         seconds, Counted(results.problem.space.size(), "setting"), fates);
}

// Among the settings that are known to be past the limit, the one that is least so.
std::string LeastNeed(const SearchResults& results) {
  const Problem& problem = results.problem;
  std::vector<std::pair<int64_t, Setting>> needs;
  for (Setting setting = 0; setting < problem.space.size(); ++setting) {
    const SettingResult& result = results.leaderboard.settings[setting];
    if (result.verdict == Verdict::kPlanTooBig) {
      needs.emplace_back(problem.forecasts[setting].pserver_bytes, setting);
    } else if (result.verdict == Verdict::kTooBig && problem.rules.limit_bytes &&
               result.peak_bytes >= *problem.rules.limit_bytes) {
      needs.emplace_back(result.peak_bytes, setting);
    }
  }
  if (needs.empty()) return "";
  const auto [bytes, setting] = std::ranges::min(needs);
  const SettingResult& result = results.leaderboard.settings[setting];
  const bool is_estimate = result.verdict == Verdict::kPlanTooBig;
  const bool is_complete = std::ranges::count(results.leaderboard.settings, Verdict::kOpen,
                                              &SettingResult::verdict) == 0;
  return absl::StrCat("no setting ", is_complete ? "" : "that was tried ", "fits below ",
                      MegabytesText(*problem.rules.limit_bytes),
                      " MB, which is max_mem_usage less buffer; the nearest is ",
                      problem.space.Text(setting), ", where ",
                      is_estimate || result.peak_is_pservers ? "a pserver" : "a trainer",
                      is_estimate ? " is estimated at " : " reached ", MegabytesText(bytes), " MB");
}

}  // namespace

SearchResults::SearchResults(const Problem& problem, std::string metric,
                             std::span<const Trial> all_trials)
    : problem(problem), metric(std::move(metric)) {
  for (const Trial& trial : all_trials) {
    if (SettingOf(problem, trial)) trials.push_back(trial);
  }
  leaderboard = Rank(problem, trials);
  std::vector<Setting> others;
  for (Setting setting = 0; setting < problem.space.size(); ++setting) {
    const SettingResult& result = leaderboard.settings[setting];
    if (result.trials > 0 && result.verdict != Verdict::kFits) others.push_back(setting);
  }
  std::ranges::stable_sort(others, {}, [&](Setting setting) {
    const SettingResult& result = leaderboard.settings[setting];
    return std::tuple(result.verdict, !result.metric, -result.score);
  });
  tried = leaderboard.ranking;
  tried.insert(tried.end(), others.begin(), others.end());
}

std::string TrialText(const Trial& trial, const std::string& metric, const Rules& rules) {
  const std::string time = absl::StrFormat("%.1f s", trial.seconds);
  if (!trial.metric) return absl::StrCat(trial.outcome_name(), " after ", time, ": ", trial.error);
  const bool is_too_big = rules.limit_bytes && trial.peak_bytes >= *rules.limit_bytes;
  return absl::StrCat(QuoteIfOdd(metric), " ", MetricText(*trial.metric), ", ",
                      MegabytesText(trial.peak_bytes), " MB, ", time, is_too_big ? ", too big" : "",
                      trial.outcome == Outcome::kDropped ? ", dropped" : "");
}

std::vector<std::string> SummaryLines(const SearchResults& results) {
  const Leaderboard& leaderboard = results.leaderboard;
  std::vector<std::string> lines;
  if (leaderboard.leader())
    lines.push_back("Best: " + SettingLine(results, leaderboard.ranking[0]));
  if (leaderboard.ranking.size() > 1) {
    lines.push_back("Next: " + SettingLine(results, leaderboard.ranking[1]));
    const auto ties = std::ranges::count_if(
        leaderboard.ranking, [&](Setting each) { return leaderboard.TiesWithLeader(each); });
    if (ties > 1) {
      lines.push_back(absl::StrCat("It is a tie: ", Counted(ties - 1, "setting"),
                                   " may be as good as the best, given the noise."));
    }
  }
  lines.push_back(FatesLine(results));
  if (std::ranges::any_of(leaderboard.settings, [](auto& each) { return each.measurements > 1; })) {
    lines.push_back(
        absl::StrFormat("The noise of one trial is about %.0f%%.", 100 * leaderboard.noise));
  }
  return lines;
}

absl::Status WhyNoWinner(const SearchResults& results) {
  const std::string need = LeastNeed(results);
  const auto last = std::find_if(
      results.trials.rbegin(), results.trials.rend(),
      [&](const Trial& trial) { return need.empty() ? !trial.metric : trial.has_failed(); });
  if (last == results.trials.rend()) {
    return absl::AbortedError(need.empty() ? "the search ended before a setting had a whole trial"
                                           : need);
  }
  return absl::AbortedError(absl::StrCat(need.empty() ? "no setting ran well" : need, "; trial ",
                                         last->id, " ",
                                         last->outcome == Outcome::kOutOfMemory ? "ran " : "",
                                         last->outcome_name(), ": ", last->error));
}

}  // namespace blockmap::tuner
