#include "runtime/kernels/exact_sum.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace blockmap::kernels {
namespace {

// It wraps instead of overflowing, since limbs that come from a peer may hold any value.
int64_t WrappingSum(int64_t x, int64_t y) {
  return static_cast<int64_t>(static_cast<uint64_t>(x) + static_cast<uint64_t>(y));
}

}  // namespace

void ExactSum::Carry() {
  for (int i = 0; i + 1 < kLimbs; ++i) {
    limbs[i + 1] = WrappingSum(limbs[i + 1], limbs[i] >> 32);
    limbs[i] &= 0xFFFFFFFF;
  }
}

void ExactSum::Merge(const ExactSum& other) {
  for (int i = 0; i < kLimbs; ++i) limbs[i] = WrappingSum(limbs[i], other.limbs[i]);
  non_finite_terms = WrappingSum(non_finite_terms, other.non_finite_terms);
  Carry();
}

double ExactSum::Value() const {
  if (non_finite_terms != 0) return std::numeric_limits<double>::quiet_NaN();
  ExactSum magnitude = *this;
  magnitude.Carry();
  const bool negative = magnitude.limbs[kLimbs - 1] < 0;
  if (negative) {
    for (int64_t& limb : magnitude.limbs) limb = WrappingSum(~limb, 1);
    magnitude.Carry();
  }
  int top = kLimbs - 1;
  while (top > 0 && magnitude.limbs[top] == 0) --top;
  double value = 0;
  for (int i = std::max(0, top - 2); i <= top; ++i) {
    value += std::ldexp(static_cast<double>(magnitude.limbs[i]), 32 * i - 1074);
  }
  return negative ? -value : value;
}

}  // namespace blockmap::kernels
