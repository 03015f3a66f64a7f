#include "runtime/kernels/device.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "runtime/kernels/rows.h"

namespace blockmap::kernels {

void Device::Read(std::span<const std::byte> values, std::byte* out) { absl::c_copy(values, out); }

void Device::Write(std::span<std::byte> values, const std::byte* from) {
  std::copy_n(from, values.size(), values.data());
}

void Device::GatherRows(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
                        std::byte* out) {
  // A row takes a prefetched cache miss and a copy.
  const int64_t cost = std::ssize(rows) * (10 + row_bytes / 8);
  pool_.ParallelForRanges(std::ssize(rows), cost, [&](int64_t begin, int64_t end, int /*thread*/) {
    kernels::GatherRows(table, rows.subspan(begin, end - begin), row_bytes,
                        out + begin * row_bytes);
  });
}

}  // namespace blockmap::kernels
