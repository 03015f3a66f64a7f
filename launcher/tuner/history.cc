#include "launcher/tuner/history.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "launcher/tuner/metric.h"

namespace blockmap::tuner {
namespace {

// A spreadsheet would run such a text, even from within quotes.
bool LooksLikeAFormula(absl::string_view text) {
  double number = 0;
  if (absl::SimpleAtod(text, &number) && std::isfinite(number)) return false;
  text = absl::StripLeadingAsciiWhitespace(text);
  return !text.empty() && absl::StrContains("=+-@", text[0]);
}

std::string Row(std::vector<std::string> cells) {
  for (std::string& cell : cells) {
    if (LooksLikeAFormula(cell)) cell = absl::StrCat("'", cell);
    if (cell.find_first_of(",;\t\"\r\n") != std::string::npos) {
      cell = absl::StrCat("\"", absl::StrReplaceAll(cell, {{"\"", "\"\""}}), "\"");
    }
  }
  return absl::StrJoin(cells, ",") + "\n";
}

std::string PeakCell(const Trial& trial) {
  if (trial.outcome == Outcome::kOutOfMemory) return "OOM";
  return trial.peak_bytes > 0 ? MegabytesText(trial.peak_bytes) : "";
}

}  // namespace

std::string HistoryCsv(const SearchResults& results) {
  const Space& space = results.problem.space;
  std::vector<std::string> header = {"job_id"};
  for (const Dimension& dimension : space.dimensions()) header.push_back(dimension.key);
  header.insert(header.end(),
                {"exec_time", results.metric, "max_mem_usage", "outcome", "error_info"});

  std::vector<std::string> rows(space.size());
  for (const Trial& trial : results.trials) {
    std::vector<std::string> cells = {absl::StrCat(trial.id)};
    for (const Dimension& dimension : space.dimensions())
      cells.push_back(trial.values.at(dimension.key));
    const Setting setting = SettingOf(results.problem, trial).value();
    const bool is_too_big =
        trial.metric && results.leaderboard.settings[setting].verdict == Verdict::kTooBig;
    cells.insert(cells.end(),
                 {absl::StrFormat("%.2f", trial.seconds),
                  trial.metric ? MetricText(*trial.metric) : "", PeakCell(trial),
                  is_too_big ? VerdictText(Verdict::kTooBig) : trial.outcome_name(), trial.error});
    rows[setting] += Row(cells);
  }
  std::string csv = Row(header);
  for (const Setting setting : results.tried) csv += rows[setting];
  return csv;
}

}  // namespace blockmap::tuner
