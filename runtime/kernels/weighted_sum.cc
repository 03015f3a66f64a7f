#include "runtime/kernels/weighted_sum.h"

#include <algorithm>

namespace blockmap::kernels {
namespace {

// Few enough to stay in the first-level cache from one source to the next.
constexpr int64_t kSummedAtOnce = 2048;

template <typename T>
void AddWeighted(const Source& source, int64_t offset, int64_t count, T* sums) {
  const T* const values = static_cast<const T*>(source.values) + offset;
  const auto weight = static_cast<T>(source.weight);
  for (int64_t i = 0; i < count; ++i) sums[i] += weight * values[i];
}

template <typename T>
void SumRange(std::span<const Source> sources, int64_t begin, int64_t end,
              std::span<std::byte* const> destinations) {
  for (int64_t offset = begin; offset < end; offset += kSummedAtOnce) {
    const int64_t count = std::min(kSummedAtOnce, end - offset);
    T* const sums = reinterpret_cast<T*>(destinations.front()) + offset;
    std::fill_n(sums, count, T{0});
    for (const Source& source : sources) AddWeighted(source, offset, count, sums);
    for (std::byte* const other : destinations.subspan(1)) {
      std::copy_n(sums, count, reinterpret_cast<T*>(other) + offset);
    }
  }
}

template <typename T>
void SumRows(std::span<const Source> sources, std::span<const int64_t> rows, int64_t width,
             std::byte* out) {
  T* const sums = reinterpret_cast<T*>(out);
  std::fill_n(sums, std::ssize(rows) * width, T{0});
  for (const Source& source : sources) {
    int64_t place = 0;
    for (int64_t row = 0; row < source.row_count; ++row) {
      while (rows[place] != source.rows[row]) ++place;
      AddWeighted(source, row * width, width, sums + place * width);
    }
  }
}

}  // namespace

void WeightedSum(std::span<const Source> sources, int64_t elements, int64_t element_bytes,
                 std::span<std::byte* const> destinations, ThreadPool& pool) {
  const auto sum = element_bytes == sizeof(double) ? SumRange<double> : SumRange<float>;
  constexpr int64_t kBytesInNanosecond = 8;
  const int64_t bytes = elements * element_bytes * (std::ssize(sources) + std::ssize(destinations));
  pool.ParallelForRanges(
      elements, bytes / kBytesInNanosecond,
      [&](int64_t begin, int64_t end, int) { sum(sources, begin, end, destinations); });
}

void WeightedSumOfRows(std::span<const Source> sources, std::span<const int64_t> rows,
                       int64_t row_elements, int64_t element_bytes, std::byte* out) {
  (element_bytes == sizeof(double) ? SumRows<double> : SumRows<float>)(sources, rows, row_elements,
                                                                       out);
}

}  // namespace blockmap::kernels
