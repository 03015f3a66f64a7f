#include "runtime/kernels/rows.h"

namespace blockmap::kernels {
namespace {

template <typename T, typename Size>
void AddRow(const std::byte* __restrict row, Size row_bytes, T* __restrict sum) {
  const size_t columns = row_bytes / sizeof(T);
#pragma GCC unroll 1  // GCC would otherwise unroll a short row instead of vectorising it.
  for (size_t column = 0; column < columns; ++column) {
    T value;
    std::memcpy(&value, row + column * sizeof(T), sizeof(T));
    sum[column] += value;
  }
}

template <typename T>
void AddRowsAs(const std::byte* rows, std::span<const uint32_t> slots, int64_t row_bytes,
               std::byte* sums) {
  WithRowBytes(row_bytes, [=](auto size) {
    for (size_t i = 0; i < slots.size(); ++i) {
      AddRow(rows + i * size, size, reinterpret_cast<T*>(sums + slots[i] * size));
    }
  });
}

template <typename T>
void AddToZerosAs(const std::byte* __restrict values, std::span<std::byte> sums) {
  T* __restrict const results = reinterpret_cast<T*>(sums.data());
  for (size_t i = 0; i < sums.size() / sizeof(T); ++i) {
    T value;
    std::memcpy(&value, values + i * sizeof(T), sizeof(T));
    results[i] = 0 + value;
  }
}

}  // namespace

void AddToZeros(const std::byte* values, bool is_double, std::span<std::byte> sums) {
  (is_double ? AddToZerosAs<double> : AddToZerosAs<float>)(values, sums);
}

void AddRows(const std::byte* rows, std::span<const uint32_t> slots, int64_t row_bytes,
             bool is_double, std::byte* sums) {
  (is_double ? AddRowsAs<double> : AddRowsAs<float>)(rows, slots, row_bytes, sums);
}

}  // namespace blockmap::kernels
