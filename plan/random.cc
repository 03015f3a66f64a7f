#include "plan/random.h"

#include <algorithm>
#include <array>
#include <numbers>

#include "base/status.h"
#include "base/text.h"

namespace blockmap {
namespace {

template <size_t N>
double Polynomial(const std::array<double, N>& highest_first, double x) {
  double sum = 0;
  for (const double coefficient : highest_first) sum = sum * x + coefficient;
  return sum;
}

// The inverse of the normal distribution function, by Peter Acklam's rational approximation. Its
// relative error is below 1.2e-9.
double NormalQuantile(double p) {
  constexpr double kTail = 0.02425;
  constexpr std::array kMiddleAbove = {-3.969683028665376e+01, 2.209460984245205e+02,
                                       -2.759285104469687e+02, 1.383577518672690e+02,
                                       -3.066479806614716e+01, 2.506628277459239e+00};
  constexpr std::array kMiddleBelow = {-5.447609879822406e+01, 1.615858368580409e+02,
                                       -1.556989798598866e+02, 6.680131188771972e+01,
                                       -1.328068155288572e+01, 1.0};
  constexpr std::array kTailAbove = {-7.784894002430293e-03, -3.223964580411365e-01,
                                     -2.400758277161838e+00, -2.549732539343734e+00,
                                     4.374664141464968e+00,  2.938163982698783e+00};
  constexpr std::array kTailBelow = {7.784695709041462e-03, 3.224671290700398e-01,
                                     2.445134137142996e+00, 3.754408661907416e+00, 1.0};
  const double centred = p - 0.5;
  if (std::abs(centred) <= 0.5 - kTail) {
    const double square = centred * centred;
    return centred * Polynomial(kMiddleAbove, square) / Polynomial(kMiddleBelow, square);
  }
  const double root = std::sqrt(-2 * std::log(std::max(std::min(p, 1 - p), 1e-300)));
  return std::copysign(Polynomial(kTailAbove, root) / Polynomial(kTailBelow, root), centred);
}

double NormalProbability(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

}  // namespace

absl::StatusOr<Distribution> Distribution::Of(absl::string_view op_type, Attribute attribute) {
  Distribution made;
  if (op_type == "uniform_random") {
    made.first_ = attribute("min", -1);
    made.span_ = attribute("max", 1) - made.first_;
    return made;
  }
  made.is_normal_ = true;
  const double mean = made.mean_ = attribute("mean", 0);
  const double deviation = made.deviation_ = attribute("std", 1);
  if (op_type == "gaussian_random") return made;
  if (op_type != "truncated_gaussian_random") return BadInput(Quote(op_type), " draws no numbers");
  // Paddle 3 has the bounds as attributes. Before, they are two deviations from the mean.
  made.low_ = attribute("a", mean - 2 * std::abs(deviation));
  made.high_ = attribute("b", mean + 2 * std::abs(deviation));
  if (!(made.low_ <= made.high_)) return BadInput("its bound 'a' is above its bound 'b'");
  const auto probability = [&](double bound) {
    return deviation == 0 ? 0.5 : NormalProbability((bound - mean) / deviation);
  };
  made.first_ = probability(made.low_);
  made.span_ = probability(made.high_) - made.first_;
  return made;
}

double Distribution::Normal(double probability) const {
  return std::clamp(mean_ + deviation_ * NormalQuantile(probability), low_, high_);
}

}  // namespace blockmap
