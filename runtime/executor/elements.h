// From a tensor's element type to the C++ type, and between element types.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>
#include <vector>

#include "absl/status/status.h"
#include "runtime/executor/tensor.h"

namespace blockmap {

bool IsFloat(DataType dtype);    // float32 or float64.
bool IsInteger(DataType dtype);  // Of any width, and not bool.
bool IsConvertible(DataType dtype);

absl::Status UnsupportedType(DataType dtype, const char* supported);

// These call `visit` with a zero of the C++ type. It may return a Status or nothing.
template <typename T, typename Visit>
absl::Status VisitAs(const Visit& visit) {
  if constexpr (std::is_void_v<decltype(visit(T{}))>) {
    visit(T{});
    return absl::OkStatus();
  } else {
    return visit(T{});
  }
}

template <typename Visit>
absl::Status VisitFloat(DataType dtype, const Visit& visit) {
  if (dtype == proto::VarType::FP32) return VisitAs<float>(visit);
  if (dtype == proto::VarType::FP64) return VisitAs<double>(visit);
  return UnsupportedType(dtype, "float32 or float64");
}

template <typename Visit>
absl::Status VisitNumber(DataType dtype, const Visit& visit) {
  if (IsFloat(dtype)) return VisitFloat(dtype, visit);
  if (dtype == proto::VarType::INT32) return VisitAs<int32_t>(visit);
  if (dtype == proto::VarType::INT64) return VisitAs<int64_t>(visit);
  return UnsupportedType(dtype, "float32, float64, int32 or int64");
}

// A static_cast, except that a float which an integer type cannot hold gives the nearest value
// that it can, and NaN gives 0.
template <typename To, typename From>
To ConvertNumber(From value) {
  if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (!(value > static_cast<From>(Limits::min()))) return value < 0 ? Limits::min() : 0;
  }
  return static_cast<To>(value);
}

// The type to add, subtract and multiply in: integers wrap around, where signed ones may not.
template <typename T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

// Between any types that are IsConvertible. Both pointers are aligned for their types.
absl::Status ConvertElements(DataType from_type, const void* from, DataType to_type, void* to,
                             int64_t count);
absl::Status Convert(const Tensor& from, DataType dtype, Tensor& to);

// The elements of a tensor of ids, labels or sizes.
absl::Status ReadIntegers(const Tensor& tensor, std::vector<int64_t>& values);

}  // namespace blockmap
