// Tells a slow peer from a dead one.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace blockmap::connection {

using Duration = std::chrono::nanoseconds;

class Heartbeat {
 public:
  // `max_period` is how often this process wants to hear from its peers.
  Heartbeat(Duration failure_timeout, std::chrono::milliseconds max_period)
      : failure_timeout_(failure_timeout), max_period_(max_period) {}

  // Takes the peer's wish. No ping is due before that.
  void PingEvery(int64_t milliseconds) {
    period_ = std::chrono::milliseconds(std::clamp<int64_t>(milliseconds, 1, max_period_.count()));
  }
  Duration period() const { return period_; }

  void NoteHeard() { silence_ = {}; }
  // Returns whether a ping is due.
  bool Advance(Duration elapsed) {
    silence_ += elapsed;
    if (period_ == Duration::zero() || (since_ping_ += elapsed) < period_) return false;
    since_ping_ = {};
    return true;
  }

  Duration silence() const { return silence_; }
  bool has_missed_two_pings() const { return silence_ >= failure_timeout_ * 2 / 5; }
  // The rest of the timeout is for telling the others, and for exiting.
  bool is_dead() const { return silence_ >= failure_timeout_ * 4 / 5; }

 private:
  const Duration failure_timeout_;
  const std::chrono::milliseconds max_period_;
  Duration period_{};
  Duration silence_{};
  Duration since_ping_{};
};

}  // namespace blockmap::connection
