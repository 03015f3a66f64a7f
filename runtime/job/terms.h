#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace blockmap {

// What the plan does not say, and processes must yet agree on, in words that a refusal can show. An
// empty text agrees with any.
struct Terms {
  std::string start;    // "--seed 0 and no --init"
  std::string batches;  // "--batch-size 64 on 1437 samples"
  // Which of the jobs that its script runs in turn a trainer wants, from 1. With 0, any.
  int job = 0;
  // Trainer 0 sends it with the plan. It counts unless the pservers have a seed of their own.
  std::optional<uint64_t> default_seed;
};

}  // namespace blockmap
