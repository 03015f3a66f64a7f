#include "runtime/tensors/row_coding.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/status.h"
#include "runtime/tensors/half.h"

namespace blockmap {
namespace {

constexpr double kLevels = 255;

HalfType HalfTypeOf(DataType stored) {
  return stored == proto::VarType::BF16 ? HalfType::kBfloat16 : HalfType::kFloat16;
}

float Decoded(RowScale scale, std::byte level) {
  return scale.low + scale.step * static_cast<float>(level);
}

}  // namespace

absl::StatusOr<CodedRows> EncodeRows(std::span<const std::byte> floats, int64_t width,
                                     DataType stored) {
  const std::span values(reinterpret_cast<const float*>(floats.data()),
                         floats.size() / sizeof(float));
  CodedRows coded = {std::vector<std::byte>(values.size() * DataTypeBytes(stored))};
  const auto too_large = [&](float value) {
    return BadInput("it has the number ", value, ", which ",
                    stored == proto::VarType::UINT8 ? "int8" : DataTypeName(stored),
                    " cannot hold");
  };
  if (stored != proto::VarType::UINT8) {
    Narrow(HalfTypeOf(stored), floats, coded.rows.data());
    std::vector<float> again(values.size());
    Widen(HalfTypeOf(stored), coded.rows, reinterpret_cast<std::byte*>(again.data()));
    for (size_t i = 0; i < values.size(); ++i) {
      if (std::isfinite(values[i]) && !std::isfinite(again[i])) return too_large(values[i]);
    }
    return coded;
  }
  for (size_t first = 0; first < values.size(); first += width) {
    const std::span row = values.subspan(first, width);
    const auto odd = std::ranges::find_if_not(row, [](float each) { return std::isfinite(each); });
    if (odd != row.end()) return too_large(*odd);
    const auto [low, high] = std::ranges::minmax(row);
    const RowScale scale = {static_cast<float>((double{high} - low) / kLevels), low};
    if (!std::isfinite(Decoded(scale, std::byte{255}))) return too_large(high);
    coded.scales.push_back(scale);
    for (int64_t i = 0; i < width && scale.step > 0; ++i) {
      const double level = std::min(std::round((double{row[i]} - low) / scale.step), kLevels);
      coded.rows[first + i] = static_cast<std::byte>(static_cast<int>(level));
    }
  }
  return coded;
}

void DecodeRow(const std::byte* row, const std::byte* scale, int64_t width, DataType stored,
               std::byte* floats) {
  if (stored != proto::VarType::UINT8)
    return Widen(HalfTypeOf(stored), std::span(row, 2 * width), floats);
  RowScale own;
  std::memcpy(static_cast<void*>(&own), scale, sizeof own);
  for (int64_t i = 0; i < width; ++i) {
    const float value = Decoded(own, row[i]);
    std::memcpy(floats + i * sizeof value, &value, sizeof value);
  }
}

}  // namespace blockmap
