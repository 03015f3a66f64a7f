#include "runtime/kernels/rows.h"

#include <cstring>

namespace blockmap::kernels {

void GatherRows(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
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
