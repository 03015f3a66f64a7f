#include "launcher/tuner/chart.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "launcher/tuner/markup.h"
#include "launcher/tuner/metric.h"

namespace blockmap::tuner {
namespace {

constexpr double kWidth = 920;
constexpr double kHeight = 450;
constexpr double kLeft = 84;
constexpr double kRight = kWidth - 20;
constexpr double kTop = 28;
constexpr double kBottom = kHeight - 72;
constexpr double kShelf = kBottom + 13;  // For settings that gave no metric.
constexpr double kFloor = kBottom + 26;
constexpr double kFarLimit = 1.5;  // Times the highest peak. It would squeeze the points together.
constexpr double kLargestShown = 1e300;  // Leaves room for the arithmetic of an axis.

// Covers some values with a few round steps.
class Axis {
 public:
  Axis(const std::vector<double>& values, double start, double end) : start_(start), end_(end) {
    const double least = values.empty() ? 0 : Bounded(std::ranges::min(values));
    const double most = values.empty() ? 1 : Bounded(std::ranges::max(values));
    const double size = std::max(std::abs(least), std::abs(most));
    const double margin = size < 1 / kLargestShown ? 1 : 0.05 * std::max(most - least, 0.1 * size);
    const double rough = (most - least + 2 * margin) / 8;
    const double decade = std::pow(10, std::floor(std::log10(rough)));
    step_ = decade * (rough <= 2 * decade ? 2 : rough <= 5 * decade ? 5 : 10);
    first_ = static_cast<int>(std::floor((least - margin) / step_));
    if (least >= 0) first_ = std::max(first_, 0);
    last_ = static_cast<int>(std::ceil((most + margin) / step_));
  }

  double Place(double value) const {
    return std::lerp(start_, end_, (Bounded(value) / step_ - first_) / (last_ - first_));
  }

  std::vector<double> Ticks() const {
    std::vector<double> ticks;
    for (int tick = first_; tick <= last_; ++tick) ticks.push_back(tick * step_);
    return ticks;
  }

 private:
  static double Bounded(double value) { return std::clamp(value, -kLargestShown, kLargestShown); }

  double start_;
  double end_;
  double step_;
  int first_;
  int last_;
};

double InMegabytes(int64_t bytes) { return static_cast<double>(bytes) / kMegabyte; }

std::string Line(const char* style, double x1, double y1, double x2, double y2) {
  return absl::StrFormat("<path class='%s' d='M%.1f %.1fL%.1f %.1f'/>\n", style, x1, y1, x2, y2);
}

std::string Label(const char* style, double x, double y, const std::string& text) {
  return absl::StrFormat("<text class='%s' x='%.1f' y='%.1f'>%s</text>\n", style, x, y,
                         Escaped(text));
}

std::string Tick(double x, const std::string& text) {
  return Line("grid", x, kTop, x, kFloor) + Label("middle", x, kFloor + 17, text);
}

std::string Limit(int64_t bytes, const Axis& memory) {
  const double x = memory.Place(InMegabytes(bytes));
  const std::string text = absl::StrCat("limit ", MegabytesText(bytes), " MB");
  if (x > kRight) return Label("limit end", kRight, kTop - 12, text + ", far to the right");
  const bool is_left = x < kWidth / 2;
  return absl::StrCat(
      absl::StrFormat("<rect class='past' x='%.1f' y='%.1f' width='%.1f' height='%.1f'/>\n", x,
                      kTop, kRight - x, kFloor - kTop),
      Line("limit", x, kTop, x, kFloor),
      Label(is_left ? "limit start" : "limit end", x + (is_left ? 7 : -7), kBottom - 8, text));
}

std::string Mark(const SearchResults& results, Setting setting, double x, const Axis& metric) {
  const SettingResult& result = results.leaderboard.settings[setting];
  const double y = result.metric ? metric.Place(*result.metric) : kShelf;
  const std::string tip =
      absl::StrCat(results.problem.space.Text(setting), "\n",
                   result.metric ? MetricText(*result.metric) + ", " : "",
                   MegabytesText(result.peak_bytes), " MB, ", VerdictText(result.verdict));
  const bool leads = setting == results.leaderboard.leader();
  const std::string bar = result.metric && result.margin > 0
                              ? Line("error", x, metric.Place(*result.metric - result.margin), x,
                                     metric.Place(*result.metric + result.margin))
                              : "";
  return absl::StrFormat(
      "%s<a href='#s%d'><circle class='%s' cx='%.1f' cy='%.1f' "
      "r='%d'><title>%s</title></circle></a>\n",
      bar, setting, StyleOf(results, setting), x, y, leads ? 8 : 5, Escaped(tip));
}

// Settings, each with its place across the chart.
using Points = std::vector<std::pair<Setting, double>>;

// The metric against `title`, whose ticks are in `background`.
std::string Chart(const SearchResults& results, const std::string& title,
                  const std::string& background, Points points) {
  std::vector<double> reach;
  for (const auto& point : points) {
    const SettingResult& result = results.leaderboard.settings[point.first];
    if (!result.metric) continue;
    reach.insert(reach.end(), {*result.metric - result.margin, *result.metric + result.margin});
  }
  const Axis metric(reach, kBottom, kTop);
  std::string svg = absl::StrFormat(
      "<svg viewBox='0 0 %.0f %.0f' role='img' aria-label='The metric against %s'>\n%s", kWidth,
      kHeight, Escaped(title), background);
  for (const double tick : metric.Ticks()) {
    svg += Line("grid", kLeft, metric.Place(tick), kRight, metric.Place(tick));
    svg += Label("end", kLeft - 8, metric.Place(tick) + 4, MetricText(tick));
  }
  const bool is_more_better = results.problem.rules.direction == Direction::kMaximize;
  absl::StrAppend(
      &svg, Line("grid", kLeft, kFloor, kRight, kFloor),
      Label("end", kLeft - 8, kShelf + 7, "none"),
      Label("middle", (kLeft + kRight) / 2, kHeight - 8, title),
      Label("start", kLeft, kTop - 12,
            absl::StrCat(results.metric, is_more_better ? ", more" : ", less", " is better")));
  // The best lies on top.
  std::ranges::reverse(points);
  for (const auto& [setting, x] : points) svg += Mark(results, setting, x, metric);
  return svg + "</svg>";
}

}  // namespace

const char* StyleOf(const SearchResults& results, Setting setting) {
  const Verdict verdict = results.leaderboard.settings[setting].verdict;
  if (verdict == Verdict::kFits) return setting == results.leaderboard.leader() ? "best" : "fits";
  if (verdict == Verdict::kDropped) return "dropped";
  return verdict == Verdict::kTooBig ? "big" : "failed";
}

std::string MemoryChartSvg(const SearchResults& results) {
  const std::optional<int64_t>& limit = results.problem.rules.limit_bytes;
  Points points;
  std::vector<double> peaks;
  for (const Setting setting : results.tried) {
    const int64_t bytes = results.leaderboard.settings[setting].peak_bytes;
    if (bytes == 0) continue;
    peaks.push_back(InMegabytes(bytes));
    points.emplace_back(setting, peaks.back());
  }
  if (limit && (peaks.empty() || InMegabytes(*limit) < kFarLimit * std::ranges::max(peaks))) {
    peaks.push_back(InMegabytes(*limit));
  }
  const Axis memory(peaks, kLeft, kRight);
  std::string background;
  for (const double tick : memory.Ticks()) background += Tick(memory.Place(tick), MetricText(tick));
  if (limit) background += Limit(*limit, memory);
  for (auto& point : points) point.second = memory.Place(point.second);
  return Chart(results, "Peak memory of the hungriest process, MB", background, points);
}

std::string DimensionChartSvg(const SearchResults& results, int index) {
  const Space& space = results.problem.space;
  const Dimension& dimension = space.dimensions()[index];
  const double column = (kRight - kLeft) / static_cast<double>(dimension.values.size());
  std::string background;
  Points points;
  for (int choice = 0; choice < std::ssize(dimension.values); ++choice) {
    const double middle =
        kLeft + column * ((dimension.is_ordered() ? dimension.ranks[choice] : choice) + 0.5);
    background += Tick(middle, dimension.values[choice]);
    std::vector<Setting> alike = results.tried;
    std::erase_if(alike, [&](Setting each) { return space.Choice(each, index) != choice; });
    // Side by side, so that their error bars can be told apart.
    const auto count = static_cast<double>(alike.size());
    const double gap = std::min(12.0, 0.8 * column / std::max(count, 1.0));
    double x = middle - gap * (count - 1) / 2;
    for (const Setting setting : alike) points.emplace_back(setting, std::exchange(x, x + gap));
  }
  return Chart(results, dimension.key, background, points);
}

}  // namespace blockmap::tuner
