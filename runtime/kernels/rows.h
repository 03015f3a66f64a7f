// Moves and adds rows of a table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

namespace blockmap::kernels {

// Calls `use(row_bytes)`, with a compile-time constant for the usual sizes. Copying a row is then a
// few moves and no call.
template <typename Use>
__attribute__((always_inline)) inline void WithRowBytes(int64_t row_bytes, const Use& use) {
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
template <typename Index>
void GatherRows(const std::byte* table, std::span<const Index> rows, int64_t row_bytes,
                std::byte* out) {
  constexpr size_t kAhead = 16;
  WithRowBytes(row_bytes, [=](auto size) {
    for (size_t i = 0; i < rows.size(); ++i) {
      if (i + kAhead < rows.size()) __builtin_prefetch(table + rows[i + kAhead] * size);
      std::memcpy(out + i * size, table + rows[i] * size, size);
    }
  });
}

// Adds row i of `rows`, which need not be aligned, to row slots[i] of `sums`, in order.
void AddRows(const std::byte* rows, std::span<const uint32_t> slots, int64_t row_bytes,
             bool is_double, std::byte* sums);

// Gives the same bits as adding `values`, which need not be aligned, to zeros in `sums`.
void AddToZeros(const std::byte* values, bool is_double, std::span<std::byte> sums);

}  // namespace blockmap::kernels
