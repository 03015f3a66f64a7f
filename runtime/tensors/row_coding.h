// Stores the float32 rows of a table in fewer bits.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "plan/program/program.h"

namespace blockmap {

// A row in 8 bits has these two, and each of its numbers is `low + step * byte`.
struct RowScale {
  float step = 0;
  float low = 0;
};

struct CodedRows {
  std::vector<std::byte> rows;
  std::vector<RowScale> scales;  // Only for UINT8.
};

// `stored` is FP16, BF16 or UINT8. Refuses a number that it cannot hold.
absl::StatusOr<CodedRows> EncodeRows(std::span<const std::byte> floats, int64_t width,
                                     DataType stored);
// One row. `scale` is used only for UINT8.
void DecodeRow(const std::byte* row, const std::byte* scale, int64_t width, DataType stored,
               std::byte* floats);

}  // namespace blockmap
