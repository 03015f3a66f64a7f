#include "runtime/kernels/rows.h"

#include <cstring>

namespace blockmap::kernels {
namespace {

// With a constant size, the copy is a few moves and no call.
template <int64_t FixedBytes>
void Gather(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
            std::byte* out) {
  constexpr size_t kAhead = 16;
  const int64_t size = FixedBytes > 0 ? FixedBytes : row_bytes;
  for (size_t i = 0; i < rows.size(); ++i, out += size) {
    if (i + kAhead < rows.size()) __builtin_prefetch(table + rows[i + kAhead] * size);
    std::memcpy(out, table + rows[i] * size, size);
  }
}

}  // namespace

void GatherRows(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
                std::byte* out) {
  switch (row_bytes) {
    case 4:
      return Gather<4>(table, rows, row_bytes, out);
    case 32:
      return Gather<32>(table, rows, row_bytes, out);
    case 64:
      return Gather<64>(table, rows, row_bytes, out);
    default:
      return Gather<0>(table, rows, row_bytes, out);
  }
}

}  // namespace blockmap::kernels
