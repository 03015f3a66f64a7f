#include "launcher/tuner/report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "launcher/tuner/chart.h"
#include "launcher/tuner/markup.h"
#include "launcher/tuner/metric.h"

namespace blockmap::tuner {
namespace {

constexpr const char* kPage =
#include "launcher/tuner/report.html.inc"
    ;

std::string Cells(const char* tag, const std::vector<std::string>& texts) {
  std::string html;
  for (const std::string& text : texts)
    absl::StrAppend(&html, "<", tag, ">", Escaped(text), "</", tag, ">");
  return html;
}

std::string Table(const SearchResults& results) {
  const Space& space = results.problem.space;
  std::vector<std::vector<int>> ids(space.size());
  std::vector<std::string> errors(space.size());
  for (const Trial& trial : results.trials) {
    const Setting setting = SettingOf(results.problem, trial).value();
    ids[setting].push_back(trial.id);
    if (!trial.error.empty()) errors[setting] = ": " + trial.error;
  }
  std::vector<std::string> header;
  for (const Dimension& dimension : space.dimensions()) header.push_back(dimension.key);
  header.insert(header.end(), {results.metric, "peak MB", "trial ids", "outcome"});
  std::string html = absl::StrCat("<tr><th></th>", Cells("th", header), "</tr>\n");
  for (const Setting setting : results.tried) {
    const SettingResult& result = results.leaderboard.settings[setting];
    std::vector<std::string> cells;
    cells.reserve(header.size());
    for (int d = 0; d < space.dimension_count(); ++d) {
      cells.push_back(space.dimensions()[d].values[space.Choice(setting, d)]);
    }
    cells.insert(cells.end(), {result.metric ? MetricText(*result.metric) : "",
                               result.peak_bytes > 0 ? MegabytesText(result.peak_bytes) : "",
                               absl::StrJoin(ids[setting], ", "),
                               VerdictText(result.verdict) + errors[setting]});
    absl::StrAppend(&html, "<tr id='s", setting, "'><td><i class='", StyleOf(results, setting),
                    "'></i></td>", Cells("td", cells), "</tr>\n");
  }
  return html;
}

}  // namespace

std::string ReportHtml(const SearchResults& results, const std::string& best_command) {
  std::vector<std::string> lines = SummaryLines(results);
  if (!results.leaderboard.leader()) lines.insert(lines.begin(), "No setting has won.");
  std::string summary = Cells("p", lines);
  if (!best_command.empty()) summary += Cells("pre", {best_command});
  std::string dimensions;
  const Space& space = results.problem.space;
  for (int d = 0; d < space.dimension_count(); ++d) {
    if (space.dimensions()[d].values.size() > 1) dimensions += DimensionChartSvg(results, d);
  }
  return absl::StrReplaceAll(kPage, {{"@SUMMARY@", summary},
                                     {"@CHART@", MemoryChartSvg(results)},
                                     {"@DIMENSIONS@", dimensions},
                                     {"@TABLE@", Table(results)}});
}

}  // namespace blockmap::tuner
