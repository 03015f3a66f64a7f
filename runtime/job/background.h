// Work that blocks on a disk, done beside a process's state machines so that its links are served
// meanwhile.
#pragma once

#include <exception>
#include <functional>

#include "absl/status/status.h"

namespace blockmap {

class BackgroundExecutor {
 public:
  virtual ~BackgroundExecutor() = default;
  // Called within an event. One job runs at a time, in order, and must not touch a state machine.
  virtual void Run(std::function<void()> job) = 0;
  // Called by a job. Runs `event` as one of the process's, unless its part in the job has ended.
  virtual void Post(std::function<void()> event) = 0;
};

// Work on another thread must report back, even if it runs out of memory or threads.
template <typename Work>
auto Catching(const Work& work) -> decltype(work()) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory");
  } catch (const std::exception& error) {
    return absl::ResourceExhaustedError(error.what());
  }
}

}  // namespace blockmap
