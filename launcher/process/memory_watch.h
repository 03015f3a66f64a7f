// The peak memory of a child and of what it has started.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>

namespace blockmap::launcher {

class MemoryWatch {
 public:
  // Just after the child was started.
  explicit MemoryWatch(pid_t child);

  // Both return the peak so far. The first may be called often, and looks when that is due.
  int64_t Update();
  int64_t Finish(int64_t kernels_peak_bytes) const;

 private:
  using Clock = std::chrono::steady_clock;

  pid_t child_;
  int64_t inherited_bytes_;
  int64_t peak_bytes_ = 0;
  Clock::time_point next_look_;
  Clock::time_point next_family_look_;
};

}  // namespace blockmap::launcher
