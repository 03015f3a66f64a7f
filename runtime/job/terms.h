#pragma once

#include <string>

namespace blockmap {

// What the plan does not say, and processes must yet agree on, in words that a refusal can show. An
// empty text agrees with any.
struct Terms {
  std::string start;    // "--seed 0 and no --init"
  std::string batches;  // "--batch-size 64 on 1437 samples"
};

}  // namespace blockmap
