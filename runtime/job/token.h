#pragma once

#include <cstdint>
#include <random>

namespace blockmap {

// Above zero, and not to be guessed.
inline int64_t RandomToken() {
  std::random_device random;
  return std::uniform_int_distribution<int64_t>(1)(random);
}

}  // namespace blockmap
