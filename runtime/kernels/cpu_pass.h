// Runs one task on the calling thread, tile by tile, with the processor's best instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <limits>
#include <mutex>
#include <optional>
#include <span>
#include <utility>

#include "runtime/kernels/kernel.h"
#include "runtime/kernels/rows.h"

namespace blockmap::kernels {

// Small enough that a tile of every operand stays in the first-level cache.
inline constexpr int kTileElements = 2 * kPieceElements;

// What one thread needs for itself.
struct PassScratch {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): raw storage for floats or doubles.
  alignas(64) std::byte tiles[kMaxKernelOperands][kTileElements * sizeof(double)];
};

// Totals that several threads add to.
struct SharedTotals {
  std::span<ExactSum> totals;
  std::mutex mutex;
};

// A task may have this many positions, which keeps its sums' limbs from overflowing.
inline constexpr int64_t kMaxPassElements = int64_t{1} << 30;

// Returns the lowest operand with a fault. A faulty gradient stops the pass at that tile.
std::optional<int> RunPass(const Task& task, PassScratch& scratch, SharedTotals& totals);

}  // namespace blockmap::kernels
