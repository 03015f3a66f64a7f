#include "launcher/tuner/findings.h"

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

std::string SettingLine(const Findings& findings, Setting setting) {
  const Standing& standing = findings.standings.settings[setting];
  return absl::StrCat(findings.problem.space.Text(setting), ": ", QuoteIfOdd(findings.metric), " ",
                      MetricText(standing.metric.value()), " in ",
                      Counted(standing.measurements, "trial"), ", peak ",
                      MegabytesText(standing.peak_bytes), " MB");
}

std::string FatesLine(const Findings& findings) {
  std::map<Verdict, int> counts;
  for (const Standing& standing : findings.standings.settings) ++counts[standing.verdict];
  std::string fates;
  for (const auto& [verdict, count] : counts) {
    absl::StrAppend(&fates, fates.empty() ? "" : ", ", count, " ", VerdictText(verdict));
  }
  double seconds = 0;
  for (const Trial& trial : findings.trials) seconds += trial.seconds;
  return absl::StrFormat("%s in %.1f s. Of %s: %s.", Counted(std::ssize(findings.trials), "trial"),
                         seconds, Counted(findings.problem.space.size(), "setting"), fates);
}

// Among the settings that are known to be past the limit, the one that is least so.
std::string LeastNeed(const Findings& findings) {
  const Problem& problem = findings.problem;
  std::vector<std::pair<int64_t, Setting>> needs;
  for (Setting setting = 0; setting < problem.space.size(); ++setting) {
    const Standing& standing = findings.standings.settings[setting];
    if (standing.verdict == Verdict::kPlanTooBig) {
      needs.emplace_back(problem.forecasts[setting].pserver_bytes, setting);
    } else if (standing.verdict == Verdict::kTooBig && problem.rules.limit_bytes &&
               standing.peak_bytes >= *problem.rules.limit_bytes) {
      needs.emplace_back(standing.peak_bytes, setting);
    }
  }
  if (needs.empty()) return "";
  const auto [bytes, setting] = std::ranges::min(needs);
  const Standing& standing = findings.standings.settings[setting];
  const bool is_estimate = standing.verdict == Verdict::kPlanTooBig;
  const bool is_complete =
      std::ranges::count(findings.standings.settings, Verdict::kOpen, &Standing::verdict) == 0;
  return absl::StrCat("no setting ", is_complete ? "" : "that was tried ", "fits below ",
                      MegabytesText(*problem.rules.limit_bytes),
                      " MB, which is max_mem_usage less buffer; the nearest is ",
                      problem.space.Text(setting), ", where ",
                      is_estimate || standing.peak_is_pservers ? "a pserver" : "a trainer",
                      is_estimate ? " is estimated at " : " reached ", MegabytesText(bytes), " MB");
}

}  // namespace

Findings::Findings(const Problem& problem, std::string metric, std::span<const Trial> all_trials)
    : problem(problem), metric(std::move(metric)) {
  for (const Trial& trial : all_trials) {
    if (SettingOf(problem, trial)) trials.push_back(trial);
  }
  standings = Rank(problem, trials);
  std::vector<Setting> others;
  for (Setting setting = 0; setting < problem.space.size(); ++setting) {
    const Standing& standing = standings.settings[setting];
    if (standing.trials > 0 && standing.verdict != Verdict::kFits) others.push_back(setting);
  }
  std::ranges::stable_sort(others, {}, [&](Setting setting) {
    const Standing& standing = standings.settings[setting];
    return std::tuple(standing.verdict, !standing.metric, -standing.score);
  });
  tried = standings.ranking;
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

std::vector<std::string> SummaryLines(const Findings& findings) {
  const Standings& standings = findings.standings;
  std::vector<std::string> lines;
  if (standings.leader()) lines.push_back("Best: " + SettingLine(findings, standings.ranking[0]));
  if (standings.ranking.size() > 1) {
    lines.push_back("Next: " + SettingLine(findings, standings.ranking[1]));
  }
  lines.push_back(FatesLine(findings));
  if (std::ranges::any_of(standings.settings, [](auto& each) { return each.measurements > 1; })) {
    lines.push_back(
        absl::StrFormat("The noise of one trial is about %.0f%%.", 100 * standings.noise));
  }
  return lines;
}

absl::Status WhyNoWinner(const Findings& findings) {
  const std::string need = LeastNeed(findings);
  const auto last = std::find_if(
      findings.trials.rbegin(), findings.trials.rend(),
      [&](const Trial& trial) { return need.empty() ? !trial.metric : trial.has_failed(); });
  if (last == findings.trials.rend()) {
    return absl::AbortedError(need.empty() ? "the search ended before a setting had a whole trial"
                                           : need);
  }
  return absl::AbortedError(absl::StrCat(need.empty() ? "no setting ran well" : need, "; trial ",
                                         last->id, " ",
                                         last->outcome == Outcome::kOutOfMemory ? "ran " : "",
                                         last->outcome_name(), ": ", last->error));
}

}  // namespace blockmap::tuner
