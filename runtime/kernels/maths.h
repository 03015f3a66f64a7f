// The maths of every per-element step of an update, written once for all devices.
//
// A step's Apply takes its constants `c` and one element of each operand. It writes the operands
// that it takes by reference, and kWrites has a bit for each of those.
#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/kernels/portable.h"

namespace blockmap::kernels::maths {

template <int Operands, unsigned Writes>
struct Step {
  static constexpr int kOperands = Operands;
  static constexpr unsigned kWrites = Writes;
};

template <typename T>
BLOCKMAP_INLINE T Larger(T x, T y) {
  return x > y ? x : y;
}

template <typename T>
BLOCKMAP_INLINE T Smaller(T x, T y) {
  return x < y ? x : y;
}

template <typename T>
BLOCKMAP_INLINE T SignOf(T x) {
  return x > 0 ? T{1} : (x < 0 ? T{-1} : T{0});
}

template <typename T>
BLOCKMAP_INLINE T Decayed(T average, T value, T decay) {
  return decay * average + (1 - decay) * value;
}

#define BLOCKMAP_UNARY(Name, expression)                                          \
  struct Name : Step<2, 0b01> {                                                   \
    template <typename T>                                                         \
    static BLOCKMAP_INLINE void Apply([[maybe_unused]] const T* c, T& out, T x) { \
      out = (expression);                                                         \
    }                                                                             \
  }

#define BLOCKMAP_BINARY(Name, expression)                                 \
  struct Name : Step<3, 0b001> {                                          \
    template <typename T>                                                 \
    static BLOCKMAP_INLINE void Apply(const T* /*c*/, T& out, T x, T y) { \
      out = (expression);                                                 \
    }                                                                     \
  }

BLOCKMAP_UNARY(Copy, x);
BLOCKMAP_UNARY(Times, (x * c[0]));
BLOCKMAP_UNARY(ScaleThenShift, (x * c[0] + c[1]));
BLOCKMAP_UNARY(ShiftThenScale, (x + c[1]) * c[0]);
BLOCKMAP_UNARY(Clip, Smaller(Larger(x, c[0]), c[1]));
BLOCKMAP_UNARY(Abs, std::abs(x));
BLOCKMAP_UNARY(Sign, SignOf(x));
BLOCKMAP_UNARY(Square, (x * x));
BLOCKMAP_UNARY(Sqrt, std::sqrt(x));
BLOCKMAP_UNARY(Rsqrt, 1 / std::sqrt(x));
BLOCKMAP_UNARY(Reciprocal, 1 / x);
BLOCKMAP_UNARY(Relu, Larger(x, T{0}));
BLOCKMAP_UNARY(Floor, std::floor(x));
BLOCKMAP_UNARY(Ceil, std::ceil(x));
BLOCKMAP_UNARY(Round, std::round(x));
BLOCKMAP_UNARY(Exp, std::exp(x));
BLOCKMAP_UNARY(Log, std::log(x));
BLOCKMAP_UNARY(Sin, std::sin(x));
BLOCKMAP_UNARY(Cos, std::cos(x));
BLOCKMAP_UNARY(Tanh, std::tanh(x));
BLOCKMAP_UNARY(Sigmoid, 1 / (1 + std::exp(-x)));
BLOCKMAP_BINARY(Add, x + y);
BLOCKMAP_BINARY(Subtract, x - y);
BLOCKMAP_BINARY(Multiply, (x * y));
BLOCKMAP_BINARY(Divide, x / y);
BLOCKMAP_BINARY(Max, Larger(x, y));
BLOCKMAP_BINARY(Min, Smaller(x, y));
BLOCKMAP_BINARY(Pow, std::pow(x, y));
// Zero in the rows that a sparse gradient leaves out, where `y` is zero.
BLOCKMAP_BINARY(Masked, y != 0 ? x : T{0});

#undef BLOCKMAP_UNARY
#undef BLOCKMAP_BINARY

struct Fill : Step<1, 0b1> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& out) {
    out = c[0];
  }
};

// Takes back a change in the rows that a sparse gradient leaves out.
struct Restore : Step<3, 0b001> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* /*c*/, T& value, T before, T present) {
    value = present != 0 ? value : before;
  }
};

// c: rate.
struct Sgd : Step<2, 0b01> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g) {
    p -= c[0] * g;
  }
};

// c: rate, momentum.
template <bool Nesterov>
struct MomentumOf : Step<3, 0b101> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& velocity) {
    velocity = velocity * c[1] + g;
    p -= c[0] * (Nesterov ? g + velocity * c[1] : velocity);
  }
};
using Momentum = MomentumOf<false>;
using Nesterov = MomentumOf<true>;

// c: decay. The gradient with an L2 penalty's.
struct AddDecay : Step<3, 0b001> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& out, T g, T p) {
    out = g + c[0] * p;
  }
};

// c: the layer's own rate, momentum, decay.
struct Lars : Step<3, 0b101> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& velocity) {
    velocity = velocity * c[1] + c[0] * (g + c[2] * p);
    p -= velocity;
  }
};

// c: the corrected rate, beta1, beta2, epsilon, the epsilon of rows without a gradient, and
// 1 - beta2. PyTorch subtracts that before it rounds, which changes its fifth digit.
struct Adam : Step<4, 0b1101> {
  template <typename T>
  static BLOCKMAP_INLINE void Moments(const T* c, T g, T& m, T& v) {
    m = Decayed(m, g, c[1]);
    v = c[2] * v + c[5] * (g * g);
  }
  template <typename T>
  static BLOCKMAP_INLINE T Change(const T* c, T m, T v, T epsilon) {
    return c[0] * (m / (std::sqrt(v) + epsilon));
  }
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& m, T& v) {
    Moments(c, g, m, v);
    p -= Change(c, m, v, c[3]);
  }
};

struct AdamAllRows : Step<5, 0b01101> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& m, T& v, T present) {
    Adam::Moments(c, g, m, v);
    p -= Adam::Change(c, m, v, present != 0 ? c[3] : c[4]);
  }
};

struct Amsgrad : Step<5, 0b11101> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& m, T& v, T& largest_v) {
    Adam::Moments(c, g, m, v);
    largest_v = Larger(v, largest_v);
    p -= Adam::Change(c, m, largest_v, c[3]);
  }
};

struct AmsgradAllRows : Step<6, 0b011101> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& m, T& v, T& largest_v, T present) {
    Adam::Moments(c, g, m, v);
    largest_v = Larger(v, largest_v);
    p -= Adam::Change(c, m, largest_v, present != 0 ? c[3] : c[4]);
  }
};

// c: decay, beta1, beta2, epsilon, and the divisors of the two moments.
struct LambDirection : Step<5, 0b11001> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& direction, T p, T g, T& m, T& v) {
    m = Decayed(m, g, c[1]);
    v = Decayed(v, g * g, c[2]);
    direction = m / c[4] / (std::sqrt(v / c[5]) + c[3]) + c[0] * p;
  }
};

// c: the corrected rate, beta1, beta2, epsilon.
struct Adamax : Step<4, 0b1101> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& m, T& norm) {
    m = Decayed(m, g, c[1]);
    norm = Larger(std::abs(g), c[2] * norm + c[3]);
    p -= c[0] * (m / norm);
  }
};

// c: beta1, beta2.
struct Moments : Step<3, 0b110> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T g, T& m, T& v) {
    m = Decayed(m, g, c[0]);
    v = Decayed(v, g * g, c[1]);
  }
};

// Paddle's NAdam and RAdam keep their counts of steps once for each element.
//
// c: beta1, the decay of the momentum, the base of that decay, and the base to the decay's power.
struct NadamDirection : Step<5, 0b11001> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& direction, T g, T m, T& power, T& product) {
    power *= c[2];
    const T fade = std::pow(power, c[1]) / 2;
    const T momentum = c[0] * (1 - fade);
    const T next = c[0] * (1 - fade * c[3]);
    product *= momentum;
    direction = next * m / (1 - product * next) + (1 - momentum) * g / (1 - product);
  }
};

// c: rate, beta2, epsilon.
struct NadamApply : Step<4, 0b1001> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T direction, T v, T& power2) {
    power2 *= c[1];
    p -= c[0] * direction / (std::sqrt(v / (1 - power2)) + c[2]);
  }
};

// c: rate, beta1, beta2, epsilon. While the variance has too few samples, it is not used.
struct Radam : Step<6, 0b111001> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T m, T v, T& power1, T& power2, T& rho) {
    power1 *= c[1];
    power2 *= c[2];
    rho = (rho * (c[2] - power2) + power2) / (1 - power2);
    const T limit = 2 / (1 - c[2]) - 1;
    const T length = limit - 2 * rho;
    const T spread = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length);
    const T adapted = std::sqrt(std::abs(spread)) * std::sqrt(1 - power2) / (std::sqrt(v) + c[3]);
    p -= c[0] * (m / (1 - power1)) * (length > 5 ? adapted : T{1});
  }
};

// c: the least rate, the greatest, and its factors after a change of sign and after none.
struct Rprop : Step<4, 0b1101> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& previous, T& rate) {
    const T agreement = g * previous;
    rate *= agreement > 0 ? c[3] : (agreement < 0 ? c[2] : T{1});
    rate = Smaller(Larger(rate, c[0]), c[1]);
    previous = agreement < 0 ? T{0} : g;
    p -= SignOf(previous) * rate;
  }
};

// c: rate, epsilon, and the weights of the old sum and of the new square.
struct Adagrad : Step<3, 0b101> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& squares) {
    squares = c[2] * squares + c[3] * g * g;
    p -= c[0] * g / (std::sqrt(squares) + c[1]);
  }
};

// c: rate, rho, epsilon.
template <bool FromNewAverage>
struct AdadeltaOf : Step<4, 0b1101> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& squares, T& changes) {
    squares = Decayed(squares, g * g, c[1]);
    const T change = std::sqrt((changes + c[2]) / (squares + c[2])) * g;
    changes = Decayed(changes, change * change, c[1]);
    p -= c[0] * (FromNewAverage ? std::sqrt((changes + c[2]) / (squares + c[2])) * g : change);
  }
};
using Adadelta = AdadeltaOf<false>;
using AdadeltaFromNewAverage = AdadeltaOf<true>;

// c: rate, decay, epsilon, momentum.
struct Rmsprop : Step<4, 0b1101> {
  template <typename T>
  static BLOCKMAP_INLINE void Move(const T* c, T& p, T g, T variance, T& velocity) {
    velocity = c[3] * velocity + c[0] * g / std::sqrt(variance + c[2]);
    p -= velocity;
  }
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& squares, T& velocity) {
    squares = Decayed(squares, g * g, c[1]);
    Move(c, p, g, squares, velocity);
  }
};

struct CenteredRmsprop : Step<5, 0b11101> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& squares, T& velocity, T& mean) {
    squares = Decayed(squares, g * g, c[1]);
    mean = Decayed(mean, g, c[1]);
    Rmsprop::Move(c, p, g, squares - mean * mean, velocity);
  }
};

// c: rate, l1, l2, and the power of the sum of squares unless that is a root.
template <bool Root>
struct FtrlOf : Step<4, 0b1101> {
  template <typename T>
  static BLOCKMAP_INLINE void Apply(const T* c, T& p, T g, T& squares, T& linear) {
    const T before = Root ? std::sqrt(squares) : std::pow(squares, c[3]);
    squares += g * g;
    const T after = Root ? std::sqrt(squares) : std::pow(squares, c[3]);
    linear = linear + g - (after - before) / c[0] * p;
    const T shrunk = (c[1] * SignOf(linear) - linear) / (after / c[0] + 2 * c[2]);
    p = std::abs(linear) > c[1] ? shrunk : T{0};
  }
};
using Ftrl = FtrlOf<true>;
using FtrlOfAnyPower = FtrlOf<false>;

}  // namespace blockmap::kernels::maths

// clang-format off
#define BLOCKMAP_FOR_EACH_STEP(X)                                                                \
  X(Copy) X(Times) X(ScaleThenShift) X(ShiftThenScale) X(Clip) X(Abs) X(Sign) X(Square) X(Sqrt)  \
  X(Rsqrt) X(Reciprocal) X(Relu) X(Floor) X(Ceil) X(Round) X(Exp) X(Log) X(Sin) X(Cos) X(Tanh)   \
  X(Sigmoid) X(Add) X(Subtract) X(Multiply) X(Divide) X(Max) X(Min) X(Pow) X(Masked) X(Fill)     \
  X(Restore) X(Sgd) X(Momentum) X(Nesterov) X(AddDecay) X(Lars) X(Adam) X(AdamAllRows)           \
  X(Amsgrad) X(AmsgradAllRows) X(LambDirection) X(Adamax) X(Adagrad) X(Adadelta)                 \
  X(AdadeltaFromNewAverage) X(Rmsprop) X(CenteredRmsprop) X(Ftrl) X(FtrlOfAnyPower) X(Moments)  \
  X(NadamDirection) X(NadamApply) X(Radam) X(Rprop)
// clang-format on
