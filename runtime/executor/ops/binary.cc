// Functions of two broadcast operands: arithmetic with its gradients, comparisons and logic.
#include <algorithm>
#include <cmath>
#include <functional>

#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

// A function has its Value, and its slopes by x and by y.
struct Add {
  template <typename T>
  static T Value(T x, T y) {
    return static_cast<T>(static_cast<Wrapping<T>>(x) + static_cast<Wrapping<T>>(y));
  }
  static int ByX(auto, auto) { return 1; }
  static int ByY(auto, auto) { return 1; }
};
struct Subtract {
  template <typename T>
  static T Value(T x, T y) {
    return static_cast<T>(static_cast<Wrapping<T>>(x) - static_cast<Wrapping<T>>(y));
  }
  static int ByX(auto, auto) { return 1; }
  static int ByY(auto, auto) { return -1; }
};
struct Multiply {
  template <typename T>
  static T Value(T x, T y) {
    return static_cast<T>(static_cast<Wrapping<T>>(x) * static_cast<Wrapping<T>>(y));
  }
  static auto ByX(auto, auto y) { return y; }
  static auto ByY(auto x, auto) { return x; }
};
struct Divide {
  template <typename T>
  static T Value(T x, T y) {
    return std::is_integral_v<T> && y == -1 ? Subtract::Value(T{0}, x) : x / y;
  }
  static auto ByX(auto, auto y) { return 1 / y; }
  static auto ByY(auto x, auto y) { return -(x / y) / y; }
};
// With the sign of the divisor, as in Python.
struct Remainder {
  template <typename T>
  static T Value(T x, T y) {
    T rest{};
    if constexpr (std::is_integral_v<T>) {
      rest = y == -1 ? 0 : x % y;
    } else {
      rest = std::fmod(x, y);
    }
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
  }
};
struct Max {
  static auto Value(auto x, auto y) { return x > y || std::isnan(x) ? x : y; }
  static int ByX(auto x, auto y) { return x > y ? 1 : 0; }
  static int ByY(auto x, auto y) { return x > y ? 0 : 1; }
};
struct Min {
  static auto Value(auto x, auto y) { return x < y || std::isnan(x) ? x : y; }
  static int ByX(auto x, auto y) { return x < y ? 1 : 0; }
  static int ByY(auto x, auto y) { return x < y ? 0 : 1; }
};
struct Power {
  template <typename T>
  static T Value(T x, T y) {
    return ConvertNumber<T>(std::pow(x, y));
  }
  static auto ByX(auto x, auto y) { return y == 0 ? 0 : y * std::pow(x, y - 1); }
  static auto ByY(auto x, auto y) { return std::log(x) * std::pow(x, y); }
};

template <typename T, typename Result, typename Function>
void Combine(const Walk& walk, const T* x, const T* y, Result* out, const Function& function) {
  walk.ForEachRun([&](const Run& run) {
    const T* left = x + run.x;
    const T* right = y + run.y;
    Result* result = out + run.out;
    if (run.x_step == 1 && run.y_step == 1) {
      std::transform(left, left + run.count, right, result, function);
      return;
    }
    for (int64_t i = 0; i < run.count; ++i) {
      result[i] = function(left[i * run.x_step], right[i * run.y_step]);
    }
  });
}

template <typename Function>
Kernel Arithmetic(Binder& op) {
  const Tensor* x = op.Input("X", kMaybeRows);
  const Tensor* y = op.Input("Y");
  const int64_t axis = op.Int("axis", -1);
  Tensor* out = op.Output("Out");
  return [=] {
    ASSIGN_OR_RETURN(const Walk walk, Broadcast(x->shape(), y->shape(), axis));
    if (!x->is_sparse) {
      out->Resize(x->dtype(), walk.shape);
    } else if (y->elements() == 1) {
      ResizeLike(*x, *out);
    } else {
      return BadInput("selected rows combine only with one number");
    }
    return VisitNumber(x->dtype(), [&]<typename T>(T) {
      constexpr bool kDivides =
          std::is_same_v<Function, Divide> || std::is_same_v<Function, Remainder>;
      if constexpr (kDivides && std::is_integral_v<T>) {
        if (std::count(y->data<T>(), y->data<T>() + y->elements(), 0) > 0) {
          return BadInput("it divides an integer by zero");
        }
      }
      Combine(walk, x->data<T>(), y->data<T>(), out->data<T>(),
              [](T left, T right) { return Function::Value(left, right); });
      return absl::OkStatus();
    });
  };
}

// Adds each term to the element of `sums` that it came from. `step` is 1, or 0 if that is one.
template <typename T, typename Term>
void Accumulate(T* sums, int64_t step, int64_t count, const Term& term) {
  if (step == 1) {
    for (int64_t i = 0; i < count; ++i) sums[i] += term(i);
    return;
  }
  double sum = *sums;
  for (int64_t i = 0; i < count; ++i) sum += term(i);
  *sums = static_cast<T>(sum);
}

template <typename Function>
Kernel ArithmeticGradient(Binder& op) {
  const Tensor* x = op.Input("X");
  const Tensor* y = op.Input("Y");
  const Tensor* out_grad = op.Input("Out@GRAD");
  op.Ignore({"Out"});
  const int64_t axis = op.Int("axis", -1);
  Tensor* x_grad = op.OptionalOutput("X@GRAD");
  Tensor* y_grad = op.OptionalOutput("Y@GRAD");
  return [=] {
    ASSIGN_OR_RETURN(const Walk walk, Broadcast(x->shape(), y->shape(), axis));
    RETURN_IF_ERROR(CheckElements(*out_grad, walk.shape, "the gradient"));
    if (x_grad != nullptr) ZerosLike(*x, *x_grad);
    if (y_grad != nullptr) ZerosLike(*y, *y_grad);
    return VisitFloat(x->dtype(), [&]<typename T>(T) {
      walk.ForEachRun([&](const Run& run) {
        const T* left = x->data<T>() + run.x;
        const T* right = y->data<T>() + run.y;
        const T* grad = out_grad->data<T>() + run.out;
        if (x_grad != nullptr) {
          Accumulate(x_grad->data<T>() + run.x, run.x_step, run.count, [&](int64_t i) -> T {
            return grad[i] * Function::ByX(left[i * run.x_step], right[i * run.y_step]);
          });
        }
        if (y_grad != nullptr) {
          Accumulate(y_grad->data<T>() + run.y, run.y_step, run.count, [&](int64_t i) -> T {
            return grad[i] * Function::ByY(left[i * run.x_step], right[i * run.y_step]);
          });
        }
      });
    });
  };
}

// Paddle takes floats within 1e-8 of each other for equal.
struct Equal {
  template <typename T>
  bool operator()(T x, T y) const {
    if constexpr (std::is_floating_point_v<T>) return x == y || std::abs(x - y) < 1e-8;
    return x == y;
  }
};
struct NotEqual {
  bool operator()(auto x, auto y) const { return !Equal()(x, y); }
};
struct EitherAlone {
  bool operator()(auto x, auto y) const { return (x != 0) != (y != 0); }
};
struct FirstIsFalse {
  bool operator()(auto x, auto) const { return x == 0; }
};

template <typename Test>
Kernel Predicate(Binder& op) {
  const Tensor* x = op.Input("X");
  const Tensor* y = std::is_same_v<Test, FirstIsFalse> ? x : op.Input("Y");
  const int64_t axis = op.Int("axis", -1);
  Tensor* out = op.Output("Out");
  return [=] {
    ASSIGN_OR_RETURN(const Walk walk, Broadcast(x->shape(), y->shape(), axis));
    out->Resize(proto::VarType::BOOL, walk.shape);
    const auto test = [&]<typename T>(T) {
      Combine(walk, x->data<T>(), y->data<T>(), out->data<uint8_t>(), Test());
    };
    return x->dtype() == proto::VarType::BOOL ? VisitAs<uint8_t>(test)
                                              : VisitNumber(x->dtype(), test);
  };
}

template <typename Function>
void AddBinary(OpTable& ops, const char* forward, const char* backward) {
  ops[forward] = Arithmetic<Function>;
  ops[backward] = ArithmeticGradient<Function>;
}

}  // namespace

void AddBinaryOps(OpTable& ops) {
  AddBinary<Add>(ops, "elementwise_add", "elementwise_add_grad");
  AddBinary<Subtract>(ops, "elementwise_sub", "elementwise_sub_grad");
  AddBinary<Multiply>(ops, "elementwise_mul", "elementwise_mul_grad");
  AddBinary<Divide>(ops, "elementwise_div", "elementwise_div_grad");
  AddBinary<Max>(ops, "elementwise_max", "elementwise_max_grad");
  AddBinary<Min>(ops, "elementwise_min", "elementwise_min_grad");
  AddBinary<Power>(ops, "elementwise_pow", "elementwise_pow_grad");
  ops["elementwise_mod"] = Arithmetic<Remainder>;
  ops.insert({{"less_than", Predicate<std::less<>>},
              {"less_equal", Predicate<std::less_equal<>>},
              {"greater_than", Predicate<std::greater<>>},
              {"greater_equal", Predicate<std::greater_equal<>>},
              {"equal", Predicate<Equal>},
              {"not_equal", Predicate<NotEqual>},
              {"logical_and", Predicate<std::logical_and<>>},
              {"logical_or", Predicate<std::logical_or<>>},
              {"logical_xor", Predicate<EitherAlone>},
              {"logical_not", Predicate<FirstIsFalse>}});
}

}  // namespace blockmap
