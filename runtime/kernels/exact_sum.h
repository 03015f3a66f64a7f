// Sums that do not depend on the order of their terms, and so not on the layout.
#pragma once

#include <cstdint>
#include <cstring>

#include "runtime/kernels/portable.h"

namespace blockmap::kernels {

// A fixed-point number wide enough for any sum of doubles. Limb i counts units of 2^(32 i - 1074).
// A limb takes 2^31 terms before Carry must be called. Two sums add limb by limb.
struct ExactSum {
  static constexpr int kLimbs = 68;

  int64_t limbs[kLimbs] = {};  // NOLINT(modernize-avoid-c-arrays): CUDA code indexes it.
  int64_t non_finite_terms = 0;

  // Calls add(counter, amount) for each counter that `term` changes.
  template <typename AddTo>
  BLOCKMAP_INLINE void Add(double term, const AddTo& add) {
    uint64_t bits = 0;
    std::memcpy(&bits, &term, sizeof(bits));
    const int exponent = static_cast<int>(bits >> 52 & 0x7FF);
    if (exponent == 0x7FF) return add(non_finite_terms, 1);
    const uint64_t fraction = bits & ((uint64_t{1} << 52) - 1);
    const uint64_t mantissa = exponent == 0 ? fraction : fraction | uint64_t{1} << 52;
    const int lowest_bit = exponent == 0 ? 0 : exponent - 1;
    const int shift = lowest_bit % 32;
    const uint64_t above = mantissa >> (32 - shift);
    const int64_t sign = bits >> 63 != 0 ? -1 : 1;
    int64_t* limb = limbs + lowest_bit / 32;
    add(limb[0], sign * static_cast<int64_t>(mantissa << shift & 0xFFFFFFFF));
    add(limb[1], sign * static_cast<int64_t>(above & 0xFFFFFFFF));
    add(limb[2], sign * static_cast<int64_t>(above >> 32));
  }
  BLOCKMAP_INLINE void Add(double term) {
    Add(term, [](int64_t& counter, int64_t amount) { counter += amount; });
  }

  // Leaves every limb but the last in [0, 2^32).
  void Carry();
  // Adds `other`, and then carries.
  void Merge(const ExactSum& other);
  // The result is within an ulp of the true sum, and is the same for equal sums. It is NaN if any
  // term was not finite.
  double Value() const;
};

// A row is summed in pieces of this many elements, counted from the row's start. Changing it, or
// the order in PieceSum, changes the bits of results.
inline constexpr int kPieceElements = 256;

template <bool Squared, typename T>
BLOCKMAP_INLINE double PieceSum(const T* values, int count) {
  constexpr int kLanes = 16;
  const auto term = [](double value) { return Squared ? value * value : value; };
  const int in_lanes = count - count % kLanes;
  double sum = 0;
  if (in_lanes > 0) {
    double lanes[kLanes] = {};  // NOLINT(modernize-avoid-c-arrays): as above.
    for (int first = 0; first < in_lanes; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(values[first + lane]);
    }
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
    }
    sum = lanes[0];
  }
  for (int i = in_lanes; i < count; ++i) sum += term(values[i]);
  return sum;
}

}  // namespace blockmap::kernels
