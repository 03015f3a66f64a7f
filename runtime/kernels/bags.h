// Sums and means over bags of a table's rows, and their gradients. Each adds in the order of the
// ids, from zero, as PyTorch's and Paddle's own kernels do on a CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

namespace blockmap::kernels {

enum class Pooling {
  kSum,
  kMean,            // Its gradient multiplies by the inverse of the count, as PyTorch's does.
  kMeanByDivision,  // Its gradient divides by the count, as Paddle's does.
};

// The slot of an id that counts for nothing, as padding does.
inline constexpr uint32_t kNoSlot = std::numeric_limits<uint32_t>::max();

struct Bags {
  Pooling pooling = Pooling::kSum;
  std::span<const uint32_t> slots;  // For each id, its row.
  // Where each bag starts among those, and where the last one ends. If it is empty, all have
  // `size`.
  std::span<const int64_t> bounds;
  int64_t size = 1;
  int64_t row_bytes = 0;
  bool is_double = false;

  int64_t count() const {
    return bounds.empty() ? std::ssize(slots) / size : std::ssize(bounds) - 1;
  }
};

// Some columns of a matrix, with a row for each bag.
template <typename Byte>
struct Columns {
  Byte* first = nullptr;
  int64_t stride_bytes = 0;
};

// For the bags from `begin` to before `end`.
void PoolBags(const Bags& bags, const std::byte* rows, int64_t begin, int64_t end,
              Columns<std::byte> out);

// Adds each bag's gradient to the rows of `sums` that its slots name.
void AddGradientsOfBags(const Bags& bags, Columns<const std::byte> gradient, std::byte* sums);

}  // namespace blockmap::kernels
