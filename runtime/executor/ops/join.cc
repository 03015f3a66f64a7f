// Ops that join tensors along an axis, or cut one apart.
#include <algorithm>

#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

enum Direction { kJoin, kCut };

// Copies between `part` and its place in `whole`, which starts at index `start` of the axis.
void CopyPart(Direction direction, const Tensor& whole, const AroundAxis& around, int64_t start,
              const Tensor& part) {
  if (part.elements() == 0) return;
  const int64_t index_bytes = around.inner * DataTypeBytes(whole.dtype());
  const int64_t piece_bytes = std::ssize(part.bytes()) / around.outer;
  for (int64_t i = 0; i < around.outer; ++i) {
    auto* from = part.data<std::byte>() + i * piece_bytes;
    auto* to = whole.data<std::byte>() + (i * around.size + start) * index_bytes;
    if (direction == kCut) std::swap(from, to);
    std::copy_n(from, piece_bytes, to);
  }
}

absl::StatusOr<Dims> ConcatenatedShape(std::span<const Tensor* const> parts, int64_t axis) {
  Dims shape = ToDims(parts.front()->shape());
  if (shape.empty()) return BadInput("its inputs need at least one dimension");
  ASSIGN_OR_RETURN(const int index, ResolveAxis(axis, parts.front()->rank()));
  for (const Tensor* part : parts.subspan(1)) {
    Dims other = ToDims(part->shape());
    const int64_t size =
        other.size() == shape.size() ? std::exchange(other[index], shape[index]) : 0;
    if (other != shape) return BadInput("its inputs differ in shape outside axis ", index);
    shape[index] += size;
  }
  return shape;
}

int64_t AxisOf(const NumberArgument& axis) { return ConvertNumber<int64_t>(axis.get()); }

NumberArgument AxisArgument(Binder& op) {
  return {static_cast<double>(op.Int("axis", 0)),
          op.Input("AxisTensor", kOptional | kOwnType | kOneElement)};
}

Kernel Concat(Binder& op) {
  const std::vector<const Tensor*> parts = op.Inputs("X");
  const NumberArgument axis = AxisArgument(op);
  op.Ignore({"num", "sections"});  // As the gradient of a `split`, it carries that op's attributes.
  Tensor* out = op.Output("Out");
  return [=] {
    ASSIGN_OR_RETURN(const Dims shape, ConcatenatedShape(parts, AxisOf(axis)));
    ASSIGN_OR_RETURN(const AroundAxis around, SplitAtAxis(shape, AxisOf(axis)));
    out->Resize(parts.front()->dtype(), shape);
    int64_t start = 0;
    for (const Tensor* part : parts) {
      CopyPart(kJoin, *out, around, start, *part);
      start += part->shape()[around.axis];
    }
    return absl::OkStatus();
  };
}

Kernel ConcatGradient(Binder& op) {
  const std::vector<const Tensor*> parts = op.Inputs("X");
  const Tensor* out_grad = op.Input("Out@GRAD");
  const NumberArgument axis = AxisArgument(op);
  const std::vector<Tensor*> grads = op.OptionalOutputs("X@GRAD");
  if (grads.size() != parts.size()) op.Refuse(BadInput("it needs an output for each input"));
  return [=] {
    ASSIGN_OR_RETURN(const Dims shape, ConcatenatedShape(parts, AxisOf(axis)));
    ASSIGN_OR_RETURN(const AroundAxis around, SplitAtAxis(shape, AxisOf(axis)));
    RETURN_IF_ERROR(CheckElements(*out_grad, shape, "the gradient"));
    int64_t start = 0;
    for (size_t i = 0; i < parts.size(); start += parts[i++]->shape()[around.axis]) {
      if (grads[i] == nullptr) continue;
      ResizeLike(*parts[i], *grads[i]);
      CopyPart(kCut, *out_grad, around, start, *grads[i]);
    }
    return absl::OkStatus();
  };
}

Kernel Split(Binder& op) {
  const Tensor* x = op.Input("X");
  const NumberArgument axis = AxisArgument(op);
  const ListArgument sections = op.List("sections", {"SectionsTensorList"});
  op.Ignore({"num"});  // The number of outputs says the same.
  const std::vector<Tensor*> parts = op.OptionalOutputs("Out");
  if (parts.empty()) op.Refuse(BadInput("it has no output"));
  return [=, sizes = Shape()]() mutable {
    ASSIGN_OR_RETURN(const AroundAxis around, SplitAtAxis(x->shape(), AxisOf(axis)));
    RETURN_IF_ERROR(sections.Get(sizes));
    if (sizes.empty()) sizes.assign(parts.size(), around.size / std::ssize(parts));
    int64_t left = around.size;
    for (const int64_t size : sizes) left -= std::clamp<int64_t>(size, 0, around.size + 1);
    if (const auto open = std::ranges::find(sizes, -1); open != sizes.end()) {
      *open = std::exchange(left, 0);
    }
    if (x->rank() == 0 || left != 0 || sizes.size() != parts.size() ||
        std::ranges::min(sizes) < 0) {
      return BadInput("it cannot cut a size of ", around.size, " into ", ShapeText(sizes));
    }
    Dims shape = ToDims(x->shape());
    int64_t start = 0;
    for (size_t i = 0; i < parts.size(); start += sizes[i++]) {
      if (parts[i] == nullptr) continue;
      shape[around.axis] = sizes[i];
      parts[i]->Resize(x->dtype(), shape);
      CopyPart(kCut, *x, around, start, *parts[i]);
    }
    return absl::OkStatus();
  };
}

Kernel Stack(Binder& op) {
  const std::vector<const Tensor*> parts = op.Inputs("X");
  const int64_t axis = op.Int("axis", 0);
  Tensor* out = op.Output("Y");
  return [=] {
    Dims shape = ToDims(parts.front()->shape());
    ASSIGN_OR_RETURN(const int index, ResolveAxis(axis, parts.front()->rank() + 1));
    shape.insert(shape.begin() + index, std::ssize(parts));
    ASSIGN_OR_RETURN(const AroundAxis around, SplitAtAxis(shape, index));
    out->Resize(parts.front()->dtype(), shape);
    for (int64_t i = 0; i < around.size; ++i) {
      if (parts[i]->shape() != parts.front()->shape())
        return BadInput("its inputs differ in shape");
      CopyPart(kJoin, *out, around, i, *parts[i]);
    }
    return absl::OkStatus();
  };
}

Kernel StackGradient(Binder& op) {
  const Tensor* out_grad = op.Input("Y@GRAD");
  op.Ignore({"X"});
  const int64_t axis = op.Int("axis", 0);
  const std::vector<Tensor*> grads = op.OptionalOutputs("X@GRAD");
  return [=] {
    ASSIGN_OR_RETURN(const AroundAxis around, SplitAtAxis(out_grad->shape(), axis));
    if (out_grad->rank() == 0 || around.size != std::ssize(grads)) {
      return BadInput("it needs an output for each index of axis ", axis);
    }
    Dims shape = ToDims(out_grad->shape());
    shape.erase(shape.begin() + around.axis);
    for (int64_t i = 0; i < around.size; ++i) {
      if (grads[i] == nullptr) continue;
      grads[i]->Resize(out_grad->dtype(), shape);
      CopyPart(kCut, *out_grad, around, i, *grads[i]);
    }
    return absl::OkStatus();
  };
}

}  // namespace

void AddJoinOps(OpTable& ops) {
  ops.insert({{"concat", Concat},
              {"concat_grad", ConcatGradient},
              {"split", Split},
              {"stack", Stack},
              {"stack_grad", StackGradient}});
}

}  // namespace blockmap
