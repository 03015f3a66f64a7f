// Ops that give constants.
#include <algorithm>
#include <cstring>

#include "absl/strings/numbers.h"
#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

using proto::VarType;

// A number as an attribute gives it. A double cannot hold every int64.
struct Constant {
  double real = 0;
  std::optional<int64_t> integer;

  absl::Status Store(DataType dtype, void* element) const {
    return integer ? ConvertElements(VarType::INT64, &*integer, dtype, element, 1)
                   : ConvertElements(VarType::FP64, &real, dtype, element, 1);
  }
};

// Gives every element the value of the first.
void RepeatFirst(const Tensor& tensor) {
  constexpr size_t kBytesInCache = 1 << 14;
  const std::span<std::byte> bytes = tensor.bytes();
  for (size_t done = DataTypeBytes(tensor.dtype()); done < bytes.size();) {
    const size_t count = std::min({done, kBytesInCache, bytes.size() - done});
    std::memcpy(bytes.data() + done, bytes.data(), count);
    done += count;
  }
}

absl::Status Fill(const Constant& value, const Tensor& tensor) {
  if (tensor.elements() == 0) return absl::OkStatus();
  RETURN_IF_ERROR(value.Store(tensor.dtype(), tensor.data<void>()));
  RepeatFirst(tensor);
  return absl::OkStatus();
}

// `value` is a float32 in most releases, so `str_value` carries the exact number.
Constant ValueOf(Binder& op) {
  Constant value{op.Float("value", 0)};
  const std::string text = op.String("str_value");
  if (text.empty()) return value;
  if (int64_t integer = 0; absl::SimpleAtoi(text, &integer)) value.integer = integer;
  if (!absl::SimpleAtod(text, &value.real)) {
    op.Refuse(BadInput("its attribute 'str_value' is ", Quote(text), ", which is no number"));
  }
  return value;
}

Kernel FillConstant(Binder& op) {
  const ListArgument sizes = op.List("shape", {"ShapeTensor", "ShapeTensorList"});
  const DataType dtype = op.Type("dtype").value_or(VarType::FP32);
  const Constant value = ValueOf(op);
  const Tensor* given = op.Input("ValueTensor", kOptional | kOneElement);
  Tensor* out = op.Output("Out");
  return [=, shape = sizes.attribute]() mutable {
    RETURN_IF_ERROR(sizes.Get(shape));
    RETURN_IF_ERROR(CheckIsShape(shape));
    out->Resize(dtype, shape);
    return Fill(given != nullptr ? Constant{given->scalar()} : value, *out);
  };
}

Kernel FillLike(Binder& op) {
  const Tensor* x = op.Input("X");
  const std::optional<DataType> dtype = op.Type("dtype");
  const Constant value = ValueOf(op);
  Tensor* out = op.Output("Out");
  return [=] {
    out->Resize(dtype.value_or(x->dtype()), x->shape());
    return Fill(value, *out);
  };
}

void AppendValues(const proto::AttrDesc& attr, std::vector<Constant>& values) {
  for (const float value : attr.floats()) values.push_back({value});
  for (const double value : attr.float64s()) values.push_back({value});
  for (const int32_t value : attr.ints()) values.push_back({.integer = value});
  for (const int64_t value : attr.longs()) values.push_back({.integer = value});
  for (const bool value : attr.bools()) values.push_back({.integer = value});
  for (const proto::Scalar& value : attr.scalars()) {
    values.push_back(value.has_r() ? Constant{value.r()}
                                   : Constant{.integer = value.b() ? 1 : value.i()});
  }
}

Kernel AssignValue(Binder& op) {
  std::vector<Constant> values;
  for (const char* name :
       {"values", "fp32_values", "fp64_values", "int32_values", "int64_values", "bool_values"}) {
    const proto::AttrDesc* attr = op.Attribute(name);
    if (attr != nullptr && values.empty()) AppendValues(*attr, values);
  }
  const Shape shape = op.Ints("shape");
  const DataType dtype = op.Type("dtype").value_or(VarType::FP32);
  if (ElementCount(shape) != std::ssize(values)) {
    op.Refuse(BadInput("it has ", Counted(std::ssize(values), "value"), " for the shape ",
                       ShapeText(shape)));
  }
  Tensor* out = op.Output("Out");
  return [=, values = std::move(values)] {
    out->Resize(dtype, shape);
    auto* element = out->data<std::byte>();
    for (const Constant& value : values) {
      RETURN_IF_ERROR(value.Store(dtype, element));
      element += DataTypeBytes(dtype);
    }
    return absl::OkStatus();
  };
}

}  // namespace

void AddFillOps(OpTable& ops) {
  ops.insert({{"fill_constant", FillConstant},
              {"fill_any_like", FillLike},
              {"fill_zeros_like", FillLike},
              {"assign_value", AssignValue}});
}

}  // namespace blockmap
