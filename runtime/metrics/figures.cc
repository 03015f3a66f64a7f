#include "runtime/metrics/figures.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"

namespace blockmap {

int DecimalsOfRate(double rate, int decimals) {
  if (!(rate > 0 && rate < 1)) return decimals;
  return std::max(decimals, 2 - static_cast<int>(std::floor(std::log10(rate))));
}

int64_t EtaSeconds(int64_t steps_left, double seconds_per_step) {
  constexpr double kMaxSeconds = 1e18;  // Fits the result's type.
  const double seconds = static_cast<double>(std::max<int64_t>(steps_left, 0)) * seconds_per_step;
  return seconds > 0 ? static_cast<int64_t>(std::min(seconds, kMaxSeconds)) : 0;
}

std::string ClockText(int64_t seconds) {
  return absl::StrFormat("%02d:%02d:%02d", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

}  // namespace blockmap
