// The arithmetic of the training log.
#pragma once

#include <cstdint>
#include <string>

namespace blockmap {

// Adds up amounts and what they are per: seconds per step, samples per second.
class Averager {
 public:
  void Add(double amount, double per = 1) {
    amount_ += amount;
    per_ += per;
  }
  bool has_mean() const { return per_ > 0; }
  // 0 if there is nothing to divide by.
  double Mean() const { return has_mean() ? amount_ / per_ : 0; }

 private:
  double amount_ = 0;
  double per_ = 0;
};

// At least `decimals`, and enough for three significant digits, so that no rate reads as 0.
int DecimalsOfRate(double rate, int decimals);

// The whole seconds that the steps left will take. Never negative.
int64_t EtaSeconds(int64_t steps_left, double seconds_per_step);

// "00:00:21", "25:00:00".
std::string ClockText(int64_t seconds);

// Bytes / 2^20, rounded down.
inline int64_t Megabytes(int64_t bytes) { return bytes >> 20; }

}  // namespace blockmap
