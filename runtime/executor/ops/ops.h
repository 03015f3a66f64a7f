// The executor's ops, a file for each family. docs/trainer.md lists them.
#pragma once

#include <span>

#include "runtime/executor/binder.h"
#include "runtime/executor/shapes.h"
#include "transpiler/base/text.h"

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

// For an output with an element for each of the input's, which may be selected rows.
inline void ResizeLike(const Tensor& input, Tensor& output) {
  output.Resize(input.dtype(), input.shape());
  output.is_sparse = input.is_sparse;
  if (input.is_sparse) output.row_ids = input.row_ids;
}

// `role` is what the op takes the tensor for, such as "the gradient".
inline absl::Status CheckElements(const Tensor& tensor, std::span<const int64_t> shape,
                                  const char* role) {
  if (tensor.elements() == ElementCount(shape)) return absl::OkStatus();
  return BadInput(role, " should be ", ShapeText(shape), ", not ", ShapeText(tensor.shape()));
}

// For a shape that the program gives.
inline absl::Status CheckIsShape(std::span<const int64_t> shape) {
  if (ElementCount(shape)) return absl::OkStatus();
  return BadInput("no tensor can have the shape ", ShapeText(shape));
}

}  // namespace blockmap
