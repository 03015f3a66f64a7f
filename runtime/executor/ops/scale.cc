// Ops that scale, shift or bound a tensor by numbers that they are given.
#include <algorithm>
#include <cmath>

#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

// As in Paddle, the numbers are first converted to the tensor's type, even an integer one.
Kernel Affine(Binder& op, NumberArgument scale, NumberArgument bias, bool bias_after_scale) {
  const Tensor* x = op.Input("X", kMaybeRows);
  Tensor* out = op.Output("Out");
  return [=] {
    ResizeLike(*x, *out);
    return VisitNumber(x->dtype(), [&]<typename T>(T) {
      const auto factor = static_cast<Wrapping<T>>(ConvertNumber<T>(scale.get()));
      const auto term = static_cast<Wrapping<T>>(ConvertNumber<T>(bias.get()));
      std::transform(x->data<T>(), x->data<T>() + x->elements(), out->data<T>(),
                     [=](Wrapping<T> value) {
                       return static_cast<T>(bias_after_scale ? factor * value + term
                                                              : factor * (value + term));
                     });
    });
  };
}

Kernel Scale(Binder& op) {
  const NumberArgument scale = op.Number("scale", 1, "ScaleTensor");
  const NumberArgument bias = op.Number("bias", 0, "BiasTensor");
  return Affine(op, scale, bias, op.Bool("bias_after_scale", true));
}

Kernel Increment(Binder& op) { return Affine(op, {1}, {op.Float("step", 1)}, true); }

Kernel Clip(Binder& op) {
  const Tensor* x = op.Input("X", kMaybeRows);
  const NumberArgument min = op.Number("min", 0, "Min");
  const NumberArgument max = op.Number("max", 0, "Max");
  Tensor* out = op.Output("Out");
  return [=] {
    if (!(min.get() <= max.get())) return BadInput("its 'min' is above its 'max'");
    ResizeLike(*x, *out);
    return VisitNumber(x->dtype(), [&]<typename T>(T) {
      const T low = ConvertNumber<T>(min.get());
      const T high = ConvertNumber<T>(max.get());
      std::transform(x->data<T>(), x->data<T>() + x->elements(), out->data<T>(),
                     [=](T value) { return std::clamp(value, low, high); });
    });
  };
}

Kernel ClipGradient(Binder& op) {
  const Tensor* x = op.Input("X");
  const Tensor* out_grad = op.Input("Out@GRAD");
  const NumberArgument min = op.Number("min", 0, "Min");
  const NumberArgument max = op.Number("max", 0, "Max");
  Tensor* x_grad = op.Output("X@GRAD");
  return [=] {
    RETURN_IF_ERROR(CheckElements(*out_grad, x->shape(), "the gradient"));
    ResizeLike(*x, *x_grad);
    return VisitFloat(x->dtype(), [&]<typename T>(T) {
      const auto low = static_cast<T>(min.get());
      const auto high = static_cast<T>(max.get());
      std::transform(x->data<T>(), x->data<T>() + x->elements(), out_grad->data<T>(),
                     x_grad->data<T>(),
                     [=](T value, T grad) { return value > low && value < high ? grad : T{0}; });
    });
  };
}

Kernel ClipByNorm(Binder& op) {
  const Tensor* x = op.Input("X", kMaybeRows);
  const Tensor* squared_norm = op.Input("SquaredNorm", kOptional | kOwnType | kOneElement);
  const double max_norm = op.Float("max_norm", 0);
  Tensor* out = op.Output("Out");
  return [=] {
    ResizeLike(*x, *out);
    return VisitFloat(x->dtype(), [&]<typename T>(T) {
      const std::span<const T> values(x->data<T>(), x->elements());
      double squares = 0;
      if (squared_norm != nullptr) {
        squares = squared_norm->scalar();
      } else {
        for (const double value : values) squares += value * value;
      }
      const double norm = std::sqrt(squares);
      const auto factor = static_cast<T>(norm <= max_norm ? 1 : max_norm / norm);
      std::ranges::transform(values, out->data<T>(), [=](T value) { return value * factor; });
    });
  };
}

}  // namespace

void AddScaleOps(OpTable& ops) {
  ops.insert({{"scale", Scale},
              {"increment", Increment},
              {"clip", Clip},
              {"clip_grad", ClipGradient},
              {"clip_by_norm", ClipByNorm}});
}

}  // namespace blockmap
