// Work that blocks, done beside a machine, so that its links are served meanwhile.
#pragma once

#include <functional>

namespace blockmap::server {

class Errands {
 public:
  virtual ~Errands() = default;
  // Called by the machine. One errand runs at a time, in order, and must not touch the machine.
  virtual void Run(std::function<void()> errand) = 0;
  // Called by an errand. Runs `event` as one of the machine's.
  virtual void Report(std::function<void()> event) = 0;
};

}  // namespace blockmap::server
