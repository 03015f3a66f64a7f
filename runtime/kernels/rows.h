#pragma once

#include <cstdint>
#include <type_traits>

namespace blockmap::kernels {

// Calls `use(row_bytes)`, with a compile-time constant for the usual sizes. Copying a row is then a
// few moves and no call.
template <typename Use>
void WithRowBytes(int64_t row_bytes, const Use& use) {
  switch (row_bytes) {
    case 4:
      return use(std::integral_constant<int64_t, 4>());
    case 32:
      return use(std::integral_constant<int64_t, 32>());
    case 64:
      return use(std::integral_constant<int64_t, 64>());
    default:
      return use(row_bytes);
  }
}

}  // namespace blockmap::kernels
