#include "runtime/kernels/device.h"

#include <algorithm>

#include "runtime/kernels/rows.h"

namespace blockmap::kernels {

void Device::Read(std::span<const std::byte> values, std::byte* out) {
  std::ranges::copy(values, out);
}

void Device::Write(std::span<std::byte> values, const std::byte* from) {
  std::copy_n(from, values.size(), values.data());
}

void Device::GatherRows(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
                        std::byte* out) {
  kernels::GatherRows(table, rows, row_bytes, out);
}

}  // namespace blockmap::kernels
