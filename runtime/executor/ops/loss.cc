// Losses of one prediction against one label between 0 and 1.
#include <algorithm>
#include <cmath>

#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

struct Slots {
  const char* x;
  const char* label;
  const char* out;
  const char* out_grad;
  const char* x_grad;
};

// A loss has its Value, its Slope by the prediction, and a Divisor for the whole batch.
struct SigmoidCrossEntropy {
  static constexpr Slots kSlots = {"X", "Label", "Out", "Out@GRAD", "X@GRAD"};
  explicit SigmoidCrossEntropy(Binder& op)
      : ignored(op.Int("ignore_index", -100)), normalize(op.Bool("normalize", false)) {}

  bool Counts(auto label) const { return ConvertNumber<int64_t>(label) != ignored; }
  template <typename T>
  T Value(T x, T label) const {
    return Counts(label) ? std::max<T>(x, 0) - x * label + std::log1p(std::exp(-std::abs(x))) : 0;
  }
  template <typename T>
  T Slope(T x, T label) const {
    return Counts(label) ? 1 / (1 + std::exp(-x)) - label : 0;
  }
  template <typename T>
  T Divisor(std::span<T> labels) const {
    if (!normalize) return 1;
    return std::max<T>(std::ranges::count_if(labels, [&](T label) { return Counts(label); }), 1);
  }

  int64_t ignored;
  bool normalize;
};

struct LogLoss {
  static constexpr Slots kSlots = {"Predicted", "Labels", "Loss", "Loss@GRAD", "Predicted@GRAD"};
  explicit LogLoss(Binder& op) : epsilon(op.Float("epsilon", 0)) {}

  double Value(double p, double label) const {
    return -label * std::log(p + epsilon) - (1 - label) * std::log(1 - p + epsilon);
  }
  double Slope(double p, double label) const {
    return -label / (p + epsilon) + (1 - label) / (1 - p + epsilon);
  }
  static int Divisor(auto) { return 1; }

  double epsilon;
};

// The bounds are Paddle's.
struct BinaryCrossEntropy {
  static constexpr Slots kSlots = {"X", "Label", "Out", "Out@GRAD", "X@GRAD"};
  explicit BinaryCrossEntropy(Binder&) {}

  static double Value(double p, double label) {
    return (label - 1) * std::max(std::log(1 - p), -100.0) - label * std::max(std::log(p), -100.0);
  }
  static double Slope(double p, double label) { return (p - label) / std::max((1 - p) * p, 1e-12); }
  static int Divisor(auto) { return 1; }
};

template <typename Loss, bool kBackward>
Kernel Compute(Binder& op) {
  const Tensor* x = op.Input(Loss::kSlots.x);
  const Tensor* label = op.Input(Loss::kSlots.label);
  const Tensor* out_grad = kBackward ? op.Input(Loss::kSlots.out_grad) : nullptr;
  const Loss loss(op);
  Tensor* result = op.Output(kBackward ? Loss::kSlots.x_grad : Loss::kSlots.out);
  return [=] {
    RETURN_IF_ERROR(CheckElements(*label, x->shape(), "the labels"));
    if (kBackward) RETURN_IF_ERROR(CheckElements(*out_grad, x->shape(), "the gradient"));
    ResizeLike(*x, *result);
    return VisitFloat(x->dtype(), [&]<typename T>(T) {
      const std::span<T> labels(label->data<T>(), label->elements());
      const auto divisor = loss.Divisor(labels);
      for (size_t i = 0; i < labels.size(); ++i) {
        const T prediction = x->data<T>()[i];
        result->data<T>()[i] =
            (kBackward ? loss.Slope(prediction, labels[i]) * out_grad->data<T>()[i]
                       : loss.Value(prediction, labels[i])) /
            divisor;
      }
    });
  };
}

}  // namespace

void AddLossOps(OpTable& ops) {
  ops.insert({{"sigmoid_cross_entropy_with_logits", Compute<SigmoidCrossEntropy, false>},
              {"sigmoid_cross_entropy_with_logits_grad", Compute<SigmoidCrossEntropy, true>},
              {"log_loss", Compute<LogLoss, false>},
              {"log_loss_grad", Compute<LogLoss, true>},
              {"bce_loss", Compute<BinaryCrossEntropy, false>},
              {"bce_loss_grad", Compute<BinaryCrossEntropy, true>}});
}

}  // namespace blockmap
