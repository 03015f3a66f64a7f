#include "runtime/executor/executor.h"

#include <memory>
#include <new>

#include "base/text.h"
#include "plan/program/dataflow.h"
#include "runtime/executor/binder.h"
#include "runtime/executor/op_table.h"

namespace blockmap {
namespace {

std::string Describe(const Op& op) {
  std::string output;
  ForEachArg(op.outputs, [&](const std::string& name) {
    if (output.empty()) output = absl::StrCat(" for ", Quote(name));
  });
  return absl::StrCat("op ", Quote(op.type), output);
}

// A kernel with the checks that all ops share.
struct CheckedKernel {
  std::string description;
  Operands operands;
  Kernel kernel;

  absl::Status CheckInputs() const {
    const Tensor* first = nullptr;
    for (const Operands::Input& input : operands.inputs) {
      const Tensor& tensor = *input.tensor;
      if (!tensor.has_value()) {
        if ((input.rules & kMaybeUnset) != 0) continue;
        return BadInput("nothing has given ", Quote(input.name), " a value");
      }
      if (tensor.is_sparse && (input.rules & kMaybeRows) == 0) {
        return BadInput(Quote(input.name), " is selected rows, which this op does not take");
      }
      if ((input.rules & kOneElement) != 0 &&
          (tensor.elements() != 1 || !IsConvertible(tensor.dtype()))) {
        return BadInput(Quote(input.name), " must be one number");
      }
      if ((input.rules & kOwnType) != 0) continue;
      if (first == nullptr) first = &tensor;
      if (tensor.dtype() != first->dtype()) return BadInput("its inputs differ in type");
    }
    return absl::OkStatus();
  }

  absl::Status Compute() const {
    RETURN_IF_ERROR(CheckInputs());
    for (const Operands::Output& output : operands.outputs) output.written->is_sparse = false;
    try {
      RETURN_IF_ERROR(kernel());
      for (const Operands::Output& output : operands.outputs) {
        output.tensor->CopyFrom(*output.written);
      }
    } catch (const std::bad_alloc&) {
      return absl::ResourceExhaustedError("its result does not fit in memory");
    }
    return absl::OkStatus();
  }

  absl::Status Run() const {
    absl::Status status = Compute();
    if (status.ok()) return status;
    std::string inputs;
    for (const Operands::Input& input : operands.inputs) {
      if (!input.tensor->has_value()) continue;
      absl::StrAppend(&inputs, inputs.empty() ? " (inputs: " : ", ", Quote(input.name), " ",
                      DataTypeName(input.tensor->dtype()), " ", ShapeText(input.tensor->shape()));
    }
    return {status.code(),
            absl::StrCat(description, ": ", status.message(), inputs, inputs.empty() ? "" : ")")};
  }
};

}  // namespace

absl::StatusOr<BoundOp> BindOp(const Program& program, const Op& op, uint64_t seed, Scope& scope) {
  const auto found = AllOps().find(op.type);
  if (found == AllOps().end()) return BadInput(Describe(op), " is not implemented");
  auto checked = std::make_shared<CheckedKernel>();
  checked->description = Describe(op);
  Binder binder(program, op, seed, scope, checked->operands);
  checked->kernel = found->second(binder);
  RETURN_IF_ERROR(InContext(checked->description, binder.Finish()));
  return BoundOp([checked = std::move(checked)] { return checked->Run(); });
}

Tensor& StepNumberIn(Scope& scope) {
  Tensor& step = scope["@BLOCKMAP_STEP_NUMBER@"];
  if (!step.has_value()) {
    step.Resize(proto::VarType::INT64, Shape());
    step.SetToZero();
  }
  return step;
}

void AddMissingOps(const Program& program, const Op& op, std::set<std::string>& missing) {
  ForEachOpWithin(program, op, [&](const Op& each) {
    if (!AllOps().contains(each.type)) missing.insert(each.type);
  });
}

}  // namespace blockmap
