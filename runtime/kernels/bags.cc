#include "runtime/kernels/bags.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace blockmap::kernels {
namespace {

// A row is gone through in pieces of a cache line, each of which stays in registers for a bag.
constexpr int64_t kPieceBytes = 64;
constexpr int64_t kBagsAhead = 8;

std::span<const uint32_t> SlotsOfBag(const Bags& bags, int64_t bag) {
  if (bags.bounds.empty()) return bags.slots.subspan(bag * bags.size, bags.size);
  return bags.slots.subspan(bags.bounds[bag], bags.bounds[bag + 1] - bags.bounds[bag]);
}

template <typename T>
T CountOf(std::span<const uint32_t> slots) {
  const int64_t count = std::ssize(slots) - std::ranges::count(slots, kNoSlot);
  return static_cast<T>(std::max<int64_t>(count, 1));
}

template <typename T, int64_t kBytes>
struct Piece {
  using Vector __attribute__((vector_size(kBytes))) = T;

  static void Pool(const Bags& bags, const std::byte* rows, int64_t begin, int64_t end,
                   Columns<std::byte> out) {
    const Bags own = bags;
    for (int64_t bag = begin; bag < end; ++bag) {
      const std::span<const uint32_t> slots = SlotsOfBag(own, bag);
      Vector sum = {};
      for (const uint32_t slot : slots) {
        if (slot == kNoSlot) continue;
        Vector row;
        std::memcpy(&row, rows + slot * own.row_bytes, kBytes);
        sum += row;
      }
      if (own.pooling != Pooling::kSum) sum /= CountOf<T>(slots);
      std::memcpy(out.first + bag * out.stride_bytes, &sum, kBytes);
    }
  }

  static void AddGradients(const Bags& bags, Columns<const std::byte> gradient, std::byte* sums) {
    const Bags own = bags;
    const int64_t count = own.count();
    for (int64_t bag = 0; bag < count; ++bag) {
      const std::span<const uint32_t> slots = SlotsOfBag(own, bag);
      __builtin_prefetch(gradient.first +
                         std::min(bag + kBagsAhead, count - 1) * gradient.stride_bytes);
      Vector term;
      std::memcpy(&term, gradient.first + bag * gradient.stride_bytes, kBytes);
      if (own.pooling == Pooling::kMean) term *= T{1} / CountOf<T>(slots);
      if (own.pooling == Pooling::kMeanByDivision) term /= CountOf<T>(slots);
      for (const uint32_t slot : slots) {
        if (slot == kNoSlot) continue;
        Vector sum;
        std::memcpy(&sum, sums + slot * own.row_bytes, kBytes);
        sum += term;
        std::memcpy(sums + slot * own.row_bytes, &sum, kBytes);
      }
    }
  }
};

// Calls `visit(piece, offset)` for pieces that cover a row: whole ones, and then halves of those.
template <typename T, int64_t kBytes, typename Visit>
void ForEachPiece(int64_t offset, int64_t row_bytes, const Visit& visit) {
  for (; offset + kBytes <= row_bytes; offset += kBytes) visit(Piece<T, kBytes>(), offset);
  if constexpr (kBytes > sizeof(T)) ForEachPiece<T, kBytes / 2>(offset, row_bytes, visit);
}

template <typename Visit>
void ForEachPiece(const Bags& bags, const Visit& visit) {
  if (bags.is_double) return ForEachPiece<double, kPieceBytes>(0, bags.row_bytes, visit);
  ForEachPiece<float, kPieceBytes>(0, bags.row_bytes, visit);
}

}  // namespace

void PoolBags(const Bags& bags, const std::byte* rows, int64_t begin, int64_t end,
              Columns<std::byte> out) {
  ForEachPiece(bags, [&](auto piece, int64_t offset) {
    piece.Pool(bags, rows + offset, begin, end, {out.first + offset, out.stride_bytes});
  });
}

void AddGradientsOfBags(const Bags& bags, Columns<const std::byte> gradient, std::byte* sums) {
  ForEachPiece(bags, [&](auto piece, int64_t offset) {
    piece.AddGradients(bags, {gradient.first + offset, gradient.stride_bytes}, sums + offset);
  });
}

}  // namespace blockmap::kernels
