// Moves rows of a table about.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace blockmap::kernels {

// Row i of `out` becomes row rows[i] of `table`. Neither need be aligned.
void GatherRows(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
                std::byte* out);

}  // namespace blockmap::kernels
