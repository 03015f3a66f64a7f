// How a pserver learns whether its script may run another job after this one.
//
// Before trainer 0 closes a job, it asks each pserver to hold on for the next. It repeats that
// until the next job has begun, or releases them when its script ends. If the script is killed,
// the hold lapses. These are calls of their own, since no connection lasts from one job to the
// next.
#pragma once

#include <atomic>
#include <chrono>

namespace blockmap::transport {

// Any thread may use it.
class JobSequence {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::seconds kHoldPeriod{1};

  // The job that the pserver serves or waits for, from 1.
  int job() const { return job_; }
  // For a pserver that joins one that is running. With 0, that is not known, and any will do.
  void JoinAt(int job) { job_ = job; }
  // Goes on to the next job if that is held for.
  bool Advance() {
    if (is_released_ || held_job_ <= job_) return false;
    ++job_;
    held_at_ = Clock::now();
    return true;
  }

  void Hold(int job) {
    if (job > held_job_) held_job_ = job;
    held_at_ = Clock::now();
  }
  void Release() { is_released_ = true; }

  bool is_released() const { return is_released_; }
  Clock::duration time_since_hold() const { return Clock::now() - held_at_.load(); }

 private:
  std::atomic<int> job_ = 1;
  std::atomic<int> held_job_ = 1;
  std::atomic<Clock::time_point> held_at_;
  std::atomic<bool> is_released_ = false;
};

}  // namespace blockmap::transport
