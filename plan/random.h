// Random numbers that depend only on a key and a position, so any range can be drawn by itself.
#pragma once

#include <cmath>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace blockmap {

// The `position`-th output of SplitMix64 (Steele, Lea and Flood, 2014), seeded with `key`.
inline uint64_t RandomBits(uint64_t key, uint64_t position) {
  uint64_t bits = key + (position + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// Uniform, above 0 and below 1.
inline double RandomFraction(uint64_t key, uint64_t position) {
  return (static_cast<double>(static_cast<int64_t>(RandomBits(key, position) >> 12)) + 0.5) *
         0x1p-52;
}

// What one of Paddle's random initializers makes of such a fraction.
class Distribution {
 public:
  using Attribute = absl::FunctionRef<double(const char* name, double otherwise)>;
  static absl::StatusOr<Distribution> Of(absl::string_view op_type, Attribute attribute);

  double operator()(double fraction) const {
    const double scaled = first_ + span_ * fraction;
    return is_normal_ ? Normal(scaled) : scaled;
  }

 private:
  double Normal(double probability) const;

  double first_ = 0;
  double span_ = 1;
  bool is_normal_ = false;
  double mean_ = 0;
  double deviation_ = 1;
  double low_ = -HUGE_VAL;
  double high_ = HUGE_VAL;
};

}  // namespace blockmap
