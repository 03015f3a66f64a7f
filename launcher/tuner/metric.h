// Reads figures from logs that others have written, and sums up a series of them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace blockmap::tuner {

// The unit of the training log, of the configuration and of everything that the tuner prints.
inline constexpr int64_t kMegabyte = int64_t{1} << 20;

// The value of `name` in a line. A number whose spelling is ambiguous, such as 12,5, gives NaN.
std::optional<double> MetricValue(absl::string_view line, absl::string_view name);

// The figure of "max_mem_reserved: 512 MB".
std::optional<double> ReservedMegabytes(absl::string_view line);

// `values` is not empty. The mean of the middle two if their number is even.
double Median(std::vector<double> values);

// The median of the later half, which leaves out warm-up and stray slow steps. Absent without
// values, or if one of that half is not finite.
std::optional<double> Summary(std::span<const double> values);

// The values that a trial must have logged before it is judged.
inline constexpr int kFirstCurvePoint = 4;

// The summaries of the first 4, 8, 16... values, as far as there are any.
std::vector<double> MetricCurve(std::span<const double> values);

// "21.5", without the unit.
std::string MegabytesText(int64_t bytes);

// Six digits or more, and no exponent for a large speed.
std::string MetricText(double metric);

}  // namespace blockmap::tuner
