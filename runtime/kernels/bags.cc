#include "runtime/kernels/bags.h"

#include <algorithm>
#include <cstring>

namespace blockmap::kernels {
namespace {

// A row is gone through in pieces of a cache line, each of which stays in registers for a bag.
constexpr int64_t kPieceBytes = 64;
constexpr int64_t kIdsAhead = 24;

std::span<const uint32_t> SlotsOfBag(const Bags& bags, int64_t bag) {
  if (bags.bounds.empty()) return bags.slots.subspan(bag * bags.size, bags.size);
  return bags.slots.subspan(bags.bounds[bag], bags.bounds[bag + 1] - bags.bounds[bag]);
}

template <typename T>
T CountOf(std::span<const uint32_t> slots) {
  const int64_t count = std::ssize(slots) - std::ranges::count(slots, kNoSlot);
  return static_cast<T>(std::max<int64_t>(count, 1));
}

// Part of a row, in vectors of a size that every CPU has. GCC would keep a larger one in memory.
template <typename T, int64_t kBytes>
class Piece {
 public:
  Piece() = default;
  explicit Piece(const std::byte* from) {
    ForEach([&](int i) { std::memcpy(&vectors_[i], from + i * kVectorBytes, kVectorBytes); });
  }
  void Store(std::byte* to) const {
    ForEach([&](int i) { std::memcpy(to + i * kVectorBytes, &vectors_[i], kVectorBytes); });
  }
  void operator+=(const Piece& other) {
    ForEach([&](int i) { vectors_[i] += other.vectors_[i]; });
  }
  void operator*=(T factor) {
    ForEach([&](int i) { vectors_[i] *= factor; });
  }
  void operator/=(T divisor) {
    ForEach([&](int i) { vectors_[i] /= divisor; });
  }

 private:
  static constexpr int64_t kVectorBytes = std::min<int64_t>(kBytes, 16);
  static constexpr int kVectors = kBytes / kVectorBytes;
  using Vector __attribute__((vector_size(kVectorBytes))) = T;

  template <typename Visit>
  __attribute__((always_inline)) static void ForEach(const Visit& visit) {
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) visit(i);
  }

  Vector vectors_[kVectors] =
      {};  // NOLINT(modernize-avoid-c-arrays): a template would drop its size.
};

// Calls visit(the row's offset) for each id of the bag that counts, and prefetches a later one's.
template <typename Visit>
__attribute__((always_inline)) inline void ForEachRow(const Bags& bags,
                                                      std::span<const uint32_t> slots,
                                                      const std::byte* rows, const Visit& visit) {
  const uint32_t* const last = bags.slots.data() + bags.slots.size() - 1;
  for (const uint32_t& slot : slots) {
    const uint32_t later = last - &slot < kIdsAhead ? slot : (&slot)[kIdsAhead];
    if (later != kNoSlot) __builtin_prefetch(rows + later * bags.row_bytes);
    if (slot != kNoSlot) visit(slot * bags.row_bytes);
  }
}

template <typename T, int64_t kBytes>
struct Loops {
  static void Pool(const Bags& given, const std::byte* rows, int64_t begin, int64_t end,
                   Columns<std::byte> out) {
    const Bags bags = given;  // No store can change a copy.
    for (int64_t bag = begin; bag < end; ++bag) {
      const std::span<const uint32_t> slots = SlotsOfBag(bags, bag);
      Piece<T, kBytes> sum;
      ForEachRow(bags, slots, rows, [&](int64_t at) { sum += Piece<T, kBytes>(rows + at); });
      if (bags.pooling != Pooling::kSum) sum /= CountOf<T>(slots);
      sum.Store(out.first + bag * out.stride_bytes);
    }
  }

  static void AddGradients(const Bags& given, Columns<const std::byte> gradient, std::byte* sums) {
    const Bags bags = given;
    const int64_t count = bags.count();
    for (int64_t bag = 0; bag < count; ++bag) {
      const std::span<const uint32_t> slots = SlotsOfBag(bags, bag);
      __builtin_prefetch(gradient.first +
                         std::min(bag + kIdsAhead, count - 1) * gradient.stride_bytes);
      Piece<T, kBytes> term(gradient.first + bag * gradient.stride_bytes);
      if (bags.pooling == Pooling::kMean) term *= T{1} / CountOf<T>(slots);
      if (bags.pooling == Pooling::kMeanByDivision) term /= CountOf<T>(slots);
      ForEachRow(bags, slots, sums, [&](int64_t at) {
        Piece<T, kBytes> sum(sums + at);
        sum += term;
        sum.Store(sums + at);
      });
    }
  }
};

// Calls `visit(loops, offset)` for pieces that cover a row: whole ones, and then halves of those.
template <typename T, int64_t kBytes, typename Visit>
void ForEachPiece(int64_t offset, int64_t row_bytes, const Visit& visit) {
  for (; offset + kBytes <= row_bytes; offset += kBytes) visit(Loops<T, kBytes>(), offset);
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
  ForEachPiece(bags, [&](auto loops, int64_t offset) {
    loops.Pool(bags, rows + offset, begin, end, {out.first + offset, out.stride_bytes});
  });
}

void AddGradientsOfBags(const Bags& bags, Columns<const std::byte> gradient, std::byte* sums) {
  ForEachPiece(bags, [&](auto loops, int64_t offset) {
    loops.AddGradients(bags, {gradient.first + offset, gradient.stride_bytes}, sums + offset);
  });
}

}  // namespace blockmap::kernels
