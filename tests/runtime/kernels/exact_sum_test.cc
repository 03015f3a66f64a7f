#include "runtime/kernels/exact_sum.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

namespace blockmap::kernels {
namespace {

double SumOf(const std::vector<double>& terms) {
  ExactSum sum;
  for (const double term : terms) sum.Add(term);
  return sum.Value();
}

TEST(ExactSum, KeepsWhatFloatingPointAdditionLoses) {
  using Limits = std::numeric_limits<double>;
  EXPECT_EQ(SumOf({}), 0);
  EXPECT_EQ(SumOf({1e300, 1, -1e300}), 1);
  EXPECT_EQ(SumOf({1e-300, -2.5, -1e-300}), -2.5);
  EXPECT_EQ(SumOf({Limits::denorm_min(), Limits::denorm_min()}), 2 * Limits::denorm_min());
  EXPECT_EQ(SumOf({Limits::max(), Limits::max(), -Limits::max()}), Limits::max());
  EXPECT_TRUE(std::isnan(SumOf({1, Limits::infinity()})));
}

TEST(ExactSum, DependsOnNeitherOrderNorGrouping) {
  std::mt19937_64 random(1);
  std::vector<double> terms(1000);
  for (double& term : terms) {
    term = std::ldexp(std::normal_distribution()(random), static_cast<int>(random() % 80));
  }
  const double expected = SumOf(terms);
  for (size_t groups = 1; groups < 20; ++groups) {
    std::ranges::shuffle(terms, random);
    std::vector<ExactSum> parts(groups);
    for (const double term : terms) parts[random() % groups].Add(term);
    ExactSum total;
    for (const ExactSum& part : parts) total.Merge(part);
    EXPECT_EQ(total.Value(), expected);
  }
}

}  // namespace
}  // namespace blockmap::kernels
