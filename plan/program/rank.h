// The limit on shapes in every file that is read.
#pragma once

#include <cstddef>

namespace blockmap {

// Paddle allows 9 dimensions and NumPy 64. A shape is walked once for each of its blocks.
inline constexpr size_t kMaxRank = 256;

}  // namespace blockmap
