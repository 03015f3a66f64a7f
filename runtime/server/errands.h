// Work that blocks, done beside a machine, so that its links are served meanwhile.
#pragma once

#include <exception>
#include <functional>

#include "absl/status/status.h"

namespace blockmap::server {

class Errands {
 public:
  virtual ~Errands() = default;
  // Called by the machine. One errand runs at a time, in order, and must not touch the machine.
  virtual void Run(std::function<void()> errand) = 0;
  // Called by an errand. Runs `event` as one of the machine's.
  virtual void Report(std::function<void()> event) = 0;
};

// An errand must report, even if it runs out of memory or threads.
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

}  // namespace blockmap::server
