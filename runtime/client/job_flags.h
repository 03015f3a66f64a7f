#pragma once

#include <cstdint>

namespace blockmap::client {

// How the pservers were started, as far as a script can also ask for it.
struct JobFlags {
  uint64_t seed = 0;
  bool saves_by_default = false;  // No user has named its folder of checkpoints.
  bool is_continued = false;
  bool replaces_trainers = false;
};

}  // namespace blockmap::client
