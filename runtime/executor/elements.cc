#include "runtime/executor/elements.h"

#include "base/status.h"

namespace blockmap {
namespace {

using proto::VarType;

// A bool is read as a byte, since one from a file may hold any.
template <typename Visit>
absl::Status VisitAny(DataType dtype, const Visit& visit) {
  switch (dtype) {
    case VarType::BOOL:
    case VarType::UINT8:
      return VisitAs<uint8_t>(visit);
    case VarType::UINT16:
      return VisitAs<uint16_t>(visit);
    case VarType::UINT32:
      return VisitAs<uint32_t>(visit);
    case VarType::UINT64:
      return VisitAs<uint64_t>(visit);
    case VarType::INT8:
      return VisitAs<int8_t>(visit);
    case VarType::INT16:
      return VisitAs<int16_t>(visit);
    default:
      return VisitNumber(dtype, visit);
  }
}

}  // namespace

bool IsFloat(DataType dtype) { return dtype == VarType::FP32 || dtype == VarType::FP64; }

bool IsInteger(DataType dtype) {
  return dtype == VarType::INT64 || dtype == VarType::INT32 || dtype == VarType::INT16 ||
         dtype == VarType::INT8 || dtype == VarType::UINT64 || dtype == VarType::UINT32 ||
         dtype == VarType::UINT16 || dtype == VarType::UINT8;
}

bool IsConvertible(DataType dtype) {
  return IsFloat(dtype) || IsInteger(dtype) || dtype == VarType::BOOL;
}

absl::Status UnsupportedType(DataType dtype, const char* supported) {
  return BadInput("it works on ", supported, ", not on ", DataTypeName(dtype));
}

absl::Status ConvertElements(DataType from_type, const void* from, DataType to_type, void* to,
                             int64_t count) {
  return VisitAny(from_type, [&]<typename From>(From) {
    const auto* source = static_cast<const From*>(from);
    if (to_type == VarType::BOOL) {
      for (int64_t i = 0; i < count; ++i) static_cast<uint8_t*>(to)[i] = source[i] != 0 ? 1 : 0;
      return absl::OkStatus();
    }
    return VisitAny(to_type, [&]<typename To>(To) {
      for (int64_t i = 0; i < count; ++i) static_cast<To*>(to)[i] = ConvertNumber<To>(source[i]);
    });
  });
}

absl::Status Convert(const Tensor& from, DataType dtype, Tensor& to) {
  to.Resize(dtype, from.shape());
  return ConvertElements(from.dtype(), from.data<void>(), dtype, to.data<void>(), from.elements());
}

absl::Status ReadIntegers(const Tensor& tensor, std::vector<int64_t>& values) {
  if (!IsInteger(tensor.dtype())) {
    return BadInput("ids, labels and sizes must be integers, not ", DataTypeName(tensor.dtype()));
  }
  values.resize(tensor.elements());
  return ConvertElements(tensor.dtype(), tensor.data<void>(), VarType::INT64, values.data(),
                         tensor.elements());
}

}  // namespace blockmap
