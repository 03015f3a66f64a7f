#include "launcher/tuner/chart.h"

#include <algorithm>
#include <cmath>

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

std::string Frame(const SearchResults& results, const Axis& memory, const Axis& metric) {
  std::string svg;
  for (const double tick : memory.Ticks()) {
    svg += Line("grid", memory.Place(tick), kTop, memory.Place(tick), kFloor);
    svg += Label("middle", memory.Place(tick), kFloor + 17, MetricText(tick));
  }
  for (const double tick : metric.Ticks()) {
    svg += Line("grid", kLeft, metric.Place(tick), kRight, metric.Place(tick));
    svg += Label("end", kLeft - 8, metric.Place(tick) + 4, MetricText(tick));
  }
  const bool is_more_better = results.problem.rules.direction == Direction::kMaximize;
  return absl::StrCat(
      svg, Line("grid", kLeft, kFloor, kRight, kFloor), Label("end", kLeft - 8, kShelf + 7, "none"),
      Label("middle", (kLeft + kRight) / 2, kHeight - 8,
            "Peak memory of the hungriest process, MB"),
      Label("start", kLeft, kTop - 12,
            absl::StrCat(results.metric, is_more_better ? ", more" : ", less", " is better")));
}

std::string Limit(int64_t bytes, const Axis& memory) {
  const double x = memory.Place(InMegabytes(bytes));
  const bool is_left = x < kWidth / 2;
  return absl::StrCat(
      absl::StrFormat("<rect class='past' x='%.1f' y='%.1f' width='%.1f' height='%.1f'/>\n", x,
                      kTop, kRight - x, kFloor - kTop),
      Line("limit", x, kTop, x, kFloor),
      Label(is_left ? "limit start" : "limit end", x + (is_left ? 7 : -7), kBottom - 8,
            absl::StrCat("limit ", MegabytesText(bytes), " MB")));
}

std::string Mark(const SearchResults& results, Setting setting, const Axis& memory,
                 const Axis& metric) {
  const SettingResult& result = results.leaderboard.settings[setting];
  const double x = memory.Place(InMegabytes(result.peak_bytes));
  const double y = result.metric ? metric.Place(*result.metric) : kShelf;
  const std::string tip =
      absl::StrCat(results.problem.space.Text(setting), "\n",
                   result.metric ? MetricText(*result.metric) + ", " : "",
                   MegabytesText(result.peak_bytes), " MB, ", VerdictText(result.verdict));
  const bool leads = setting == results.leaderboard.leader();
  return absl::StrFormat(
      "<a href='#s%d'><circle class='%s' cx='%.1f' cy='%.1f' "
      "r='%d'><title>%s</title></circle></a>\n",
      setting, StyleOf(results, setting), x, y, leads ? 8 : 5, Escaped(tip));
}

}  // namespace

const char* StyleOf(const SearchResults& results, Setting setting) {
  const Verdict verdict = results.leaderboard.settings[setting].verdict;
  if (verdict == Verdict::kFits) return setting == results.leaderboard.leader() ? "best" : "fits";
  if (verdict == Verdict::kDropped) return "dropped";
  return verdict == Verdict::kTooBig ? "big" : "failed";
}

std::string ChartSvg(const SearchResults& results) {
  const std::optional<int64_t>& limit = results.problem.rules.limit_bytes;
  std::vector<Setting> shown;
  std::vector<double> peaks;
  std::vector<double> metrics;
  for (const Setting setting : results.tried) {
    const SettingResult& result = results.leaderboard.settings[setting];
    if (result.peak_bytes == 0) continue;
    shown.push_back(setting);
    peaks.push_back(InMegabytes(result.peak_bytes));
    if (result.metric) metrics.push_back(*result.metric);
  }
  if (limit) peaks.push_back(InMegabytes(*limit));
  const Axis memory(peaks, kLeft, kRight);
  const Axis metric(metrics, kBottom, kTop);

  std::string svg = absl::StrFormat(
      "<svg viewBox='0 0 %.0f %.0f' role='img' aria-label='The metric against peak memory'>\n%s",
      kWidth, kHeight, Frame(results, memory, metric));
  if (limit) svg += Limit(*limit, memory);
  std::ranges::reverse(shown);  // The best lies on top.
  for (const Setting setting : shown) svg += Mark(results, setting, memory, metric);
  return svg + "</svg>";
}

}  // namespace blockmap::tuner
