// Moves rows of a table about.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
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

// Row i of `out` becomes row rows[i] of `table`. Neither need be aligned.
void GatherRows(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
                std::byte* out);

}  // namespace blockmap::kernels
