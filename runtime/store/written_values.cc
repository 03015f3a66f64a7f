#include "runtime/store/written_values.h"

#include <cmath>
#include <cstring>

#include "base/status.h"
#include "base/text.h"

namespace blockmap::update {
namespace {

template <typename T>
bool HasNan(std::span<const std::byte> values) {
  for (size_t offset = 0; offset + sizeof(T) <= values.size(); offset += sizeof(T)) {
    T value;
    std::memcpy(&value, values.data() + offset, sizeof(T));
    if (std::isnan(value)) return true;
  }
  return false;
}

}  // namespace

absl::Status CheckHasNoNan(absl::string_view name, absl::string_view dtype,
                           std::span<const std::byte> values) {
  const bool has_nan =
      dtype == "float32" ? HasNan<float>(values) : dtype == "float64" && HasNan<double>(values);
  if (!has_nan) return absl::OkStatus();
  return BadInput("the values that are given to ", Quote(name),
                  " hold a NaN; give each of its elements a number");
}

}  // namespace blockmap::update
