#include "runtime/kernels/device.h"

#include <algorithm>
#include <cstring>

#include "runtime/kernels/rows.h"

namespace blockmap::kernels {

void Device::Read(std::span<const std::byte> values, std::byte* out) {
  std::ranges::copy(values, out);
}

void Device::GatherRows(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
                        std::byte* out) {
  constexpr size_t kAhead = 16;
  WithRowBytes(row_bytes, [&](auto size) {
    for (size_t i = 0; i < rows.size(); ++i, out += size) {
      if (i + kAhead < rows.size()) __builtin_prefetch(table + rows[i + kAhead] * size);
      std::memcpy(out, table + rows[i] * size, size);
    }
  });
}

}  // namespace blockmap::kernels
