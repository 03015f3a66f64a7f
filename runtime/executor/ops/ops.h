// The executor's ops, a file for each family. docs/trainer.md lists them.
#pragma once

#include <span>

#include "base/text.h"
#include "runtime/executor/binder.h"
#include "runtime/executor/shapes.h"

namespace blockmap {

void AddActivationOps(OpTable& ops);
void AddBinaryOps(OpTable& ops);
void AddControlOps(OpTable& ops);
void AddFillOps(OpTable& ops);
void AddJoinOps(OpTable& ops);
void AddLossOps(OpTable& ops);
void AddMatrixOps(OpTable& ops);
void AddRandomOps(OpTable& ops);
void AddRankingOps(OpTable& ops);
void AddReduceOps(OpTable& ops);
void AddReshapeOps(OpTable& ops);
void AddRowOps(OpTable& ops);
void AddScaleOps(OpTable& ops);
void AddSoftmaxOps(OpTable& ops);

// For an output with an element for each of the input's, which may be selected rows.
inline void ResizeLike(const Tensor& input, Tensor& output) {
  output.Resize(input.dtype(), input.shape());
  output.is_sparse = input.is_sparse;
  if (input.is_sparse) output.row_ids = input.row_ids;
}

inline void ZerosLike(const Tensor& input, Tensor& output) {
  ResizeLike(input, output);
  output.SetToZero();
}

// `role` is what the op takes the tensor for, such as "the gradient".
inline absl::Status CheckElements(const Tensor& tensor, std::span<const int64_t> shape,
                                  const char* role) {
  if (tensor.elements() == ElementCount(shape)) return absl::OkStatus();
  return BadInput(role, " should be ", ShapeText(shape), ", not ", ShapeText(tensor.shape()));
}

// The shape of a forward op's X, for its gradient op. Most eras hand over XShape, an empty tensor
// that has X's dimensions and one of 0, in place of X itself.
class ForwardShape {
 public:
  enum ZeroIs { kFirst, kLast };
  explicit ForwardShape(Binder& op, ZeroIs zero_is = kFirst)
      : has_zero_(op.HasInput("XShape")),
        zero_is_(zero_is),
        tensor_(op.Input(has_zero_ ? "XShape" : "X", kOwnType)) {
    op.Ignore({"X"});
  }

  std::span<const int64_t> get() const {
    const std::span<const int64_t> shape = tensor_->shape();
    if (!has_zero_ || shape.empty()) return shape;
    return shape.subspan(zero_is_ == kFirst ? 1 : 0, shape.size() - 1);
  }

  static void Record(const Tensor& x, Tensor& x_shape, ZeroIs zero_is = kFirst) {
    Dims shape = ToDims(x.shape());
    shape.insert(zero_is == kFirst ? shape.begin() : shape.end(), 0);
    x_shape.Resize(x.dtype(), shape);
  }

 private:
  bool has_zero_;
  ZeroIs zero_is_;
  const Tensor* tensor_;
};

// For a shape that the program gives.
inline absl::Status CheckIsShape(std::span<const int64_t> shape) {
  if (ElementCount(shape)) return absl::OkStatus();
  return BadInput("no tensor can have the shape ", ShapeText(shape));
}

}  // namespace blockmap
