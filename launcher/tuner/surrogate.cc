#include "launcher/tuner/surrogate.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace blockmap::tuner {
namespace {

constexpr double kAdditiveShare = 0.8;
// Two values this share of a dimension's range apart are still much alike.
constexpr double kReach = 0.7;
constexpr double kLikenessWithoutOrder = 0.3;

double Dot(const std::vector<double>& shorter, const std::vector<double>& longer) {
  return std::inner_product(shorter.begin(), shorter.end(), longer.begin(), 0.0);
}

double Likeness(const Dimension& dimension, int a, int b) {
  if (a == b) return 1;
  if (!dimension.is_ordered()) return kLikenessWithoutOrder;
  // Matérn 3/2: smooth enough to follow a slope, and rough enough to allow a peak.
  const double distance = std::sqrt(3.0) * std::abs(dimension.ranks[a] - dimension.ranks[b]) /
                          (kReach * std::ssize(dimension.values));
  return (1 + distance) * std::exp(-distance);
}

}  // namespace

Surrogate::Surrogate(const Space& space, std::vector<Observation> observations, Prediction prior)
    : space_(space), observations_(std::move(observations)), prior_(prior) {
  std::vector<double> values;
  for (const Observation& observation : observations_) {
    std::vector<double> row(factor_.size());
    for (size_t j = 0; j < row.size(); ++j) {
      row[j] = Covariance(observation.setting, observations_[j].setting);
    }
    row = Whiten(std::move(row));
    const double unexplained = std::max(std::pow(prior_.deviation, 2) - Dot(row, row), 0.0);
    row.push_back(std::sqrt(unexplained + std::pow(observation.deviation, 2)));
    factor_.push_back(std::move(row));
    values.push_back(observation.value - prior_.mean);
  }
  whitened_values_ = Whiten(std::move(values));
}

Prediction Surrogate::At(Setting setting) const {
  std::vector<double> weights(observations_.size());
  for (size_t j = 0; j < weights.size(); ++j) {
    weights[j] = Covariance(setting, observations_[j].setting);
  }
  weights = Whiten(std::move(weights));
  return {prior_.mean + Dot(weights, whitened_values_),
          std::sqrt(std::max(std::pow(prior_.deviation, 2) - Dot(weights, weights), 0.0))};
}

double Surrogate::Covariance(Setting a, Setting b) const {
  double sum = 0;
  double product = 1;
  int searched = 0;
  for (int d = 0; d < space_.dimension_count(); ++d) {
    const Dimension& dimension = space_.dimensions()[d];
    if (dimension.values.size() == 1) continue;
    const double likeness = Likeness(dimension, space_.Choice(a, d), space_.Choice(b, d));
    sum += likeness;
    product *= likeness;
    ++searched;
  }
  const double mean = searched == 0 ? 1 : sum / searched;
  return std::pow(prior_.deviation, 2) * std::lerp(product, mean, kAdditiveShare);
}

std::vector<double> Surrogate::Whiten(std::vector<double> vector) const {
  for (size_t i = 0; i < vector.size(); ++i) {
    for (size_t j = 0; j < i; ++j) vector[i] -= factor_[i][j] * vector[j];
    vector[i] /= factor_[i][i];
  }
  return vector;
}

}  // namespace blockmap::tuner
