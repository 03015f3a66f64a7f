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

// A loss has its Value and its Slope by the prediction, for the element at an index. Prepare checks
// its own inputs, and gives what the whole batch is divided by.
struct SigmoidCrossEntropy {
  static constexpr Slots kSlots = {"X", "Label", "Out", "Out@GRAD", "X@GRAD"};
  explicit SigmoidCrossEntropy(Binder& op)
      : ignored(op.Int("ignore_index", -100)),
        normalize(op.Bool("normalize", false)),
        weights(op.Input("pos_weight", kOptional)),
        weighs_softplus(op.Bool(kWeighsSoftplus, false)) {
    if (weights != nullptr && op.Attribute(kWeighsSoftplus) == nullptr) {
      op.Refuse(BadInput("what its input 'pos_weight' does depends on Paddle's release, which the ",
                         "program does not name; multiply the loss by a weight instead"));
    }
  }

  bool Counts(auto label) const { return ConvertNumber<int64_t>(label) != ignored; }
  template <typename T>
  T Weight(int64_t index) const {
    return weights != nullptr ? weights->data<T>()[index] : 1;
  }
  template <typename T>
  T Value(T x, T label, int64_t index) const {
    if (!Counts(label)) return 0;
    const T weight = Weight<T>(index);
    const T tail = std::log1p(std::exp(-std::abs(x)));
    return weighs_softplus ? (1 - label) * x + weight * (std::max<T>(-x, 0) + tail)
                           : std::max<T>(x, 0) - x * label + weight * tail;
  }
  template <typename T>
  T Slope(T x, T label, int64_t index) const {
    if (!Counts(label)) return 0;
    const T weight = Weight<T>(index);
    return weighs_softplus ? 1 - label - weight / (1 + std::exp(x))
                           : weight / (1 + std::exp(-x)) - label;
  }
  template <typename T>
  absl::StatusOr<T> Prepare(const Shape& shape, std::span<T> labels) const {
    if (weights != nullptr) RETURN_IF_ERROR(CheckElements(*weights, shape, "'pos_weight'"));
    if (!normalize) return T{1};
    return std::max<T>(std::ranges::count_if(labels, [&](T label) { return Counts(label); }), 1);
  }

  static constexpr const char* kWeighsSoftplus = "blockmap_weighs_softplus";
  int64_t ignored;
  bool normalize;
  const Tensor* weights;
  bool weighs_softplus;
};

struct LogLoss {
  static constexpr Slots kSlots = {"Predicted", "Labels", "Loss", "Loss@GRAD", "Predicted@GRAD"};
  explicit LogLoss(Binder& op) : epsilon(op.Float("epsilon", 0)) {}

  double Value(double p, double label, int64_t) const {
    return -label * std::log(p + epsilon) - (1 - label) * std::log(1 - p + epsilon);
  }
  double Slope(double p, double label, int64_t) const {
    return -label / (p + epsilon) + (1 - label) / (1 - p + epsilon);
  }
  static absl::StatusOr<int> Prepare(const Shape&, auto) { return 1; }

  double epsilon;
};

// The bounds are Paddle's.
struct BinaryCrossEntropy {
  static constexpr Slots kSlots = {"X", "Label", "Out", "Out@GRAD", "X@GRAD"};
  explicit BinaryCrossEntropy(Binder&) {}

  static double Value(double p, double label, int64_t) {
    return (label - 1) * std::max(std::log(1 - p), -100.0) - label * std::max(std::log(p), -100.0);
  }
  static double Slope(double p, double label, int64_t) {
    return (p - label) / std::max((1 - p) * p, 1e-12);
  }
  static absl::StatusOr<int> Prepare(const Shape&, auto) { return 1; }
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
      ASSIGN_OR_RETURN(const auto divisor, loss.Prepare(x->shape(), labels));
      for (int64_t i = 0; i < std::ssize(labels); ++i) {
        const T prediction = x->data<T>()[i];
        result->data<T>()[i] =
            (kBackward ? loss.Slope(prediction, labels[i], i) * out_grad->data<T>()[i]
                       : loss.Value(prediction, labels[i], i)) /
            divisor;
      }
      return absl::OkStatus();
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
