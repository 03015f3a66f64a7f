// Combines trainers' gradients on the CPU, without applying them. Sources are added in their order,
// so no cut or thread count changes a bit. Elements are floats or doubles.
#pragma once

#include <cstddef>
#include <span>

#include "runtime/kernels/kernel.h"
#include "runtime/kernels/thread_pool.h"

namespace blockmap::kernels {

// Writes the same result to each of the destinations. There must be a source and a destination.
void WeightedSum(std::span<const Source> sources, int64_t elements, int64_t element_bytes,
                 std::span<std::byte* const> destinations, ThreadPool& pool);

// `rows` ascend, and include those of every source. `out` gets the values of each.
void WeightedSumOfRows(std::span<const Source> sources, std::span<const int64_t> rows,
                       int64_t row_elements, int64_t element_bytes, std::byte* out);

}  // namespace blockmap::kernels
