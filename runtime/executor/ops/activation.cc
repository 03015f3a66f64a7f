// Functions of one element, and their gradients.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

// A function's Value takes an element of X. Its Slope takes one of input kSlopeFrom, which is what
// Paddle hands to the gradient op. One with attributes reads them from the binder.
struct Relu {
  static constexpr const char* kSlopeFrom = "Out";
  static auto Value(auto x) { return x < 0 ? 0 : x; }
  static auto Slope(auto y) { return y > 0 ? 1 : 0; }
};
struct Sigmoid {
  static constexpr const char* kSlopeFrom = "Out";
  static auto Value(auto x) { return 1 / (1 + std::exp(-x)); }
  static auto Slope(auto y) { return y * (1 - y); }
};
struct Tanh {
  static constexpr const char* kSlopeFrom = "Out";
  static auto Value(auto x) { return std::tanh(x); }
  static auto Slope(auto y) { return 1 - y * y; }
};
struct Square {
  static constexpr const char* kSlopeFrom = "X";
  static auto Value(auto x) { return x * x; }
  static auto Slope(auto x) { return 2 * x; }
};
struct Sqrt {
  static constexpr const char* kSlopeFrom = "Out";
  static auto Value(auto x) { return std::sqrt(x); }
  static auto Slope(auto y) { return 1 / (2 * y); }
};
struct Rsqrt {
  static constexpr const char* kSlopeFrom = "Out";
  static auto Value(auto x) { return 1 / std::sqrt(x); }
  static auto Slope(auto y) { return -y * y * y / 2; }
};
struct Reciprocal {
  static constexpr const char* kSlopeFrom = "Out";
  static auto Value(auto x) { return 1 / x; }
  static auto Slope(auto y) { return -y * y; }
};
struct Exp {
  static constexpr const char* kSlopeFrom = "Out";
  static auto Value(auto x) { return std::exp(x); }
  static auto Slope(auto y) { return y; }
};
struct Log {
  static constexpr const char* kSlopeFrom = "X";
  static auto Value(auto x) { return std::log(x); }
  static auto Slope(auto x) { return 1 / x; }
};
struct Sin {
  static constexpr const char* kSlopeFrom = "X";
  static auto Value(auto x) { return std::sin(x); }
  static auto Slope(auto x) { return std::cos(x); }
};
struct Cos {
  static constexpr const char* kSlopeFrom = "X";
  static auto Value(auto x) { return std::cos(x); }
  static auto Slope(auto x) { return -std::sin(x); }
};
struct Sign {
  static auto Value(auto x) { return x > 0 ? 1 : (x < 0 ? -1 : x); }
};
struct Abs {
  static constexpr const char* kSlopeFrom = "X";
  static auto Value(auto x) { return std::abs(x); }
  static auto Slope(auto x) { return Sign::Value(x); }
};
struct Floor {
  static auto Value(auto x) { return std::floor(x); }
};
struct Ceil {
  static auto Value(auto x) { return std::ceil(x); }
};

struct LeakyRelu {
  static constexpr const char* kSlopeFrom = "X";
  explicit LeakyRelu(Binder& op) : alpha(op.Float("alpha", 0.02)) {}
  auto Value(auto x) const { return x * Slope(x); }
  auto Slope(auto x) const { return static_cast<decltype(x)>(x > 0 ? 1 : alpha); }
  double alpha;
};

struct Pow {
  static constexpr const char* kSlopeFrom = "X";
  explicit Pow(Binder& op) : factor(op.Number("factor", 1, "FactorTensor")) {}
  double Value(double x) const { return std::pow(x, factor.get()); }
  double Slope(double x) const {
    const double power = factor.get();
    return power == 0 ? 0 : power * std::pow(x, power - 1);
  }
  NumberArgument factor;
};

struct Gelu {
  static constexpr const char* kSlopeFrom = "X";
  static constexpr double kRootOfTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  static constexpr double kCubic = 0.044715;
  explicit Gelu(Binder& op) : approximate(op.Bool("approximate", false)) {}
  double Gate(double x) const {
    return approximate ? (1 + std::tanh(kRootOfTwoOverPi * x * (1 + kCubic * x * x))) / 2
                       : std::erfc(-x / std::numbers::sqrt2) / 2;
  }
  double Value(double x) const { return x * Gate(x); }
  double Slope(double x) const {
    const double gate = Gate(x);
    return gate + x * kRootOfTwoOverPi *
                      (approximate ? 2 * gate * (1 - gate) * (1 + 3 * kCubic * x * x)
                                   : std::exp(-x * x / 2) / 2);
  }
  bool approximate;
};

template <typename Function>
Function WithAttributes(Binder& op) {
  if constexpr (std::is_empty_v<Function>) {
    return {};
  } else {
    return Function(op);
  }
}

template <typename Function>
Kernel Forward(Binder& op) {
  const Tensor* x = op.Input("X", kMaybeRows);
  const auto function = WithAttributes<Function>(op);
  Tensor* out = op.Output("Out");
  return [=] {
    ResizeLike(*x, *out);
    return VisitFloat(x->dtype(), [&]<typename T>(T) {
      std::transform(x->data<T>(), x->data<T>() + x->elements(), out->data<T>(),
                     [&](T value) { return static_cast<T>(function.Value(value)); });
    });
  };
}

template <typename Function>
Kernel Backward(Binder& op) {
  // Paddle 1.8 gives leaky_relu_grad the output, which has the input's sign.
  const bool out_serves = std::is_same_v<Function, LeakyRelu> && !op.HasInput("X");
  const Tensor* at = op.Input(out_serves ? "Out" : Function::kSlopeFrom);
  const Tensor* out_grad = op.Input("Out@GRAD");
  op.Ignore({"X", "Out"});
  const auto function = WithAttributes<Function>(op);
  Tensor* x_grad = op.Output("X@GRAD");
  return [=] {
    RETURN_IF_ERROR(CheckElements(*out_grad, at->shape(), "the gradient"));
    ResizeLike(*at, *x_grad);
    return VisitFloat(at->dtype(), [&]<typename T>(T) {
      std::transform(at->data<T>(), at->data<T>() + at->elements(), out_grad->data<T>(),
                     x_grad->data<T>(),
                     [&](T value, T grad) { return grad * static_cast<T>(function.Slope(value)); });
    });
  };
}

// Of a function that is flat between its jumps.
Kernel ZeroGradient(Binder& op) {
  const Tensor* out_grad = op.Input("Out@GRAD");
  op.Ignore({"X", "Out"});
  Tensor* x_grad = op.Output("X@GRAD");
  return [=] {
    ZerosLike(*out_grad, *x_grad);
    return absl::OkStatus();
  };
}

template <typename Function>
void AddActivation(OpTable& ops, const char* forward, const char* backward) {
  ops[forward] = Forward<Function>;
  ops[backward] = Backward<Function>;
}

}  // namespace

void AddActivationOps(OpTable& ops) {
  AddActivation<Abs>(ops, "abs", "abs_grad");
  AddActivation<Cos>(ops, "cos", "cos_grad");
  AddActivation<Exp>(ops, "exp", "exp_grad");
  AddActivation<Gelu>(ops, "gelu", "gelu_grad");
  AddActivation<LeakyRelu>(ops, "leaky_relu", "leaky_relu_grad");
  AddActivation<Log>(ops, "log", "log_grad");
  AddActivation<Pow>(ops, "pow", "pow_grad");
  AddActivation<Reciprocal>(ops, "reciprocal", "reciprocal_grad");
  AddActivation<Relu>(ops, "relu", "relu_grad");
  AddActivation<Rsqrt>(ops, "rsqrt", "rsqrt_grad");
  AddActivation<Sigmoid>(ops, "sigmoid", "sigmoid_grad");
  AddActivation<Sin>(ops, "sin", "sin_grad");
  AddActivation<Sqrt>(ops, "sqrt", "sqrt_grad");
  AddActivation<Square>(ops, "square", "square_grad");
  AddActivation<Tanh>(ops, "tanh", "tanh_grad");
  ops.insert({{"ceil", Forward<Ceil>},
              {"ceil_grad", ZeroGradient},
              {"floor", Forward<Floor>},
              {"floor_grad", ZeroGradient},
              {"sign", Forward<Sign>}});  // Paddle makes its gradient a `scale` by 0.
}

}  // namespace blockmap
