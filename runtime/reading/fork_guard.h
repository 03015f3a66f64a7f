// Servers fork workers while other threads look rows up or apply a delta. A child must inherit no
// lock of those threads, and nothing that they have half changed.
#pragma once

namespace blockmap::reading {

// No thread can fork while there is one. A thread may have several.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();
};

}  // namespace blockmap::reading
