// Ops that copy, convert or choose.
#include <algorithm>

#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

Kernel Assign(Binder& op) {
  const Tensor* x = op.Input("X", kMaybeRows);
  Tensor* out = op.Output("Out");
  return [=] {
    out->CopyFrom(*x);
    return absl::OkStatus();
  };
}

Kernel Cast(Binder& op) {
  const Tensor* x = op.Input("X");
  op.Type("in_dtype");  // So that a type which cannot be read is refused now.
  const DataType dtype = op.Type("out_dtype").value_or(proto::VarType::FP32);
  Tensor* out = op.Output("Out");
  return [=] { return Convert(*x, dtype, *out); };
}

// The block's ops write the outputs themselves, since all blocks share one scope.
Kernel ConditionalBlock(Binder& op) {
  op.Ignore({"Cond", "Input", "skip_eager_deletion_vars"});
  const Kernel block = op.SubBlock("sub_block");
  if (op.Bool("is_scalar_condition", false)) {
    const Tensor* condition = op.Input("Cond", kOneElement);
    return [=] { return condition->scalar() != 0 ? block() : absl::OkStatus(); };
  }
  const std::vector<const Tensor*> inputs = op.Inputs("Input", kOptional | kOwnType | kMaybeUnset);
  return [=] {
    const bool any_is_empty = std::ranges::count(inputs, 0, &Tensor::elements) > 0;
    return any_is_empty ? absl::OkStatus() : block();
  };
}

Kernel SelectInput(Binder& op) {
  const std::vector<const Tensor*> choices = op.Inputs("X", kOwnType | kMaybeRows | kMaybeUnset);
  const Tensor* mask = op.Input("Mask", kOneElement);
  Tensor* out = op.Output("Out");
  return [=] {
    const auto index = ConvertNumber<int64_t>(mask->scalar());
    if (index < 0 || index >= std::ssize(choices) || !choices[index]->has_value()) {
      return BadInput("it chooses input ", index, ", which has no value");
    }
    out->CopyFrom(*choices[index]);
    return absl::OkStatus();
  };
}

}  // namespace

void AddControlOps(OpTable& ops) {
  ops.insert({{"assign", Assign},
              {"cast", Cast},
              {"conditional_block", ConditionalBlock},
              {"select_input", SelectInput}});
}

}  // namespace blockmap
