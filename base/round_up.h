#pragma once

#include <cstdint>

namespace blockmap {

inline constexpr int64_t kCacheLineBytes = 64;

constexpr int64_t RoundUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace blockmap
