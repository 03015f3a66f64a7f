// Softmax, and the cross-entropies of a distribution over classes.
#include <algorithm>
#include <cmath>

#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

// The elements of a tensor along one axis.
template <typename T>
struct Lane {
  Lane(const Tensor& tensor, const AroundAxis& around, int64_t lane)
      : first(tensor.data<T>() + around.LaneStart(lane)), step(around.inner) {}
  T& operator[](int64_t i) const { return first[i * step]; }

  T* first;
  int64_t step;
};

// Calls visit(zero of the type, lane) for each lane.
template <typename Visit>
absl::Status ForEachLane(DataType dtype, const AroundAxis& around, const Visit& visit) {
  if (around.size == 0) return BadInput("its axis of classes is empty");
  return VisitFloat(dtype, [&](auto zero) {
    for (int64_t lane = 0; lane < around.lanes(); ++lane) visit(zero, lane);
  });
}

// Paddle bounds the logits at 64 below the highest, so that no probability is zero and a separate
// cross-entropy's gradient stays finite.
absl::Status ComputeSoftmax(const Tensor& logits, const AroundAxis& around, bool take_log,
                            Tensor& result) {
  ResizeLike(logits, result);
  return ForEachLane(logits.dtype(), around, [&]<typename T>(T, int64_t lane) {
    const Lane<T> x(logits, around, lane);
    const Lane<T> out(result, around, lane);
    T highest = x[0];
    for (int64_t i = 1; i < around.size; ++i) highest = std::max(highest, x[i]);
    const auto shifted = [&](int64_t i) { return std::max<T>(x[i] - highest, -64); };
    double sum = 0;
    for (int64_t i = 0; i < around.size; ++i) sum += out[i] = std::exp(shifted(i));
    const auto norm = static_cast<T>(take_log ? std::log(sum) : sum);
    for (int64_t i = 0; i < around.size; ++i) out[i] = take_log ? shifted(i) - norm : out[i] / norm;
  });
}

template <bool kLog>
Kernel Softmax(Binder& op) {
  const Tensor* x = op.Input("X");
  const int64_t axis = op.Int("axis", -1);
  Tensor* out = op.Output("Out");
  return [=] {
    ASSIGN_OR_RETURN(const AroundAxis around, SplitAtAxis(x->shape(), axis));
    return ComputeSoftmax(*x, around, kLog, *out);
  };
}

template <bool kLog>
Kernel SoftmaxGradient(Binder& op) {
  const Tensor* out = op.Input("Out");
  const Tensor* out_grad = op.Input("Out@GRAD");
  const int64_t axis = op.Int("axis", -1);
  Tensor* x_grad = op.Output("X@GRAD");
  return [=] {
    ASSIGN_OR_RETURN(const AroundAxis around, SplitAtAxis(out->shape(), axis));
    RETURN_IF_ERROR(CheckElements(*out_grad, out->shape(), "the gradient"));
    ResizeLike(*out, *x_grad);
    return ForEachLane(out->dtype(), around, [&]<typename T>(T, int64_t lane) {
      const Lane<T> y(*out, around, lane);
      const Lane<T> dy(*out_grad, around, lane);
      const Lane<T> dx(*x_grad, around, lane);
      double wide_sum = 0;
      for (int64_t i = 0; i < around.size; ++i) wide_sum += kLog ? dy[i] : dy[i] * y[i];
      const auto sum = static_cast<T>(wide_sum);
      for (int64_t i = 0; i < around.size; ++i) {
        dx[i] = kLog ? dy[i] - std::exp(y[i]) * sum : (dy[i] - sum) * y[i];
      }
    });
  };
}

// Paddle's stand-in for the logarithm of zero.
template <typename T>
T FiniteLog(T probability) {
  return probability == 0 ? static_cast<T>(-1e20) : std::log(probability);
}

// A class for each lane, or with `soft_label` a distribution.
class Labels {
 public:
  explicit Labels(Binder& op)
      : soft_(op.Bool("soft_label", false)),
        ignored_(op.Int("ignore_index", -100)),
        trains_ignored_class_(op.Bool("blockmap_trains_ignored_class", false)),
        axis_(op.Int("axis", -1)),
        tensor_(op.Input("Label", soft_ ? 0U : kOwnType)) {
    op.Ignore({"numeric_stable_mode"});  // It chooses between two of Paddle's GPU kernels.
  }

  // Checks the labels against the shape of the scores, for the calls below.
  absl::Status Read(std::span<const int64_t> shape) {
    if (shape.empty()) return BadInput("its input has no axis of classes");
    ASSIGN_OR_RETURN(around_, SplitAtAxis(shape, axis_));
    loss_shape_.assign(shape.begin(), shape.end());
    loss_shape_[around_.axis] = 1;
    RETURN_IF_ERROR(CheckElements(*tensor_, soft_ ? shape : loss_shape_, "the labels"));
    if (soft_) return absl::OkStatus();
    RETURN_IF_ERROR(ReadIntegers(*tensor_, classes_));
    for (const int64_t label : classes_) {
      if ((label < 0 || label >= around_.size) && label != ignored_) {
        return BadInput("label ", label, " is outside the classes 0 to ", around_.size - 1);
      }
    }
    return absl::OkStatus();
  }

  const AroundAxis& around() const { return around_; }
  const Shape& loss_shape() const { return loss_shape_; }
  bool IsIgnored(int64_t lane) const {
    const bool is_trained = trains_ignored_class_ && ignored_ >= 0 && ignored_ < around_.size;
    return !soft_ && classes_[lane] == ignored_ && !is_trained;
  }

  // Calls visit(class, weight) for the lane's label, or for each class of a soft one.
  template <typename T, typename Visit>
  void ForEachClass(int64_t lane, const Visit& visit) const {
    if (soft_) {
      const Lane<T> weights(*tensor_, around_, lane);
      for (int64_t i = 0; i < around_.size; ++i) visit(i, weights[i]);
    } else if (!IsIgnored(lane)) {
      visit(classes_[lane], T{1});
    }
  }

  absl::Status ComputeLoss(const Tensor& probabilities, Tensor& loss) const {
    loss.Resize(probabilities.dtype(), loss_shape_);
    return ForEachLane(loss.dtype(), around_, [&]<typename T>(T, int64_t lane) {
      const Lane<T> p(probabilities, around_, lane);
      double sum = 0;
      ForEachClass<T>(lane, [&](int64_t i, T weight) { sum -= weight * FiniteLog(p[i]); });
      loss.data<T>()[lane] = static_cast<T>(sum);
    });
  }

 private:
  bool soft_;
  int64_t ignored_;
  bool trains_ignored_class_;
  int64_t axis_;
  const Tensor* tensor_;
  AroundAxis around_;
  Shape loss_shape_;
  std::vector<int64_t> classes_;
};

Kernel SoftmaxCrossEntropy(Binder& op) {
  const Tensor* logits = op.Input("Logits");
  const bool use_softmax = op.Bool("use_softmax", true);
  Tensor* softmax = op.Output("Softmax");
  Tensor* loss = op.Output("Loss");
  return [=, labels = Labels(op)]() mutable {
    RETURN_IF_ERROR(labels.Read(logits->shape()));
    if (use_softmax) {
      RETURN_IF_ERROR(ComputeSoftmax(*logits, labels.around(), false, *softmax));
    } else {
      softmax->CopyFrom(*logits);
    }
    return labels.ComputeLoss(*softmax, *loss);
  };
}

// By the logits if `through_softmax`, where Paddle takes soft labels to add up to 1.
Kernel CrossEntropyGradient(Binder& op, const Tensor* probabilities, const Tensor* loss_grad,
                            bool through_softmax, Tensor* grad) {
  return [=, labels = Labels(op)]() mutable {
    RETURN_IF_ERROR(labels.Read(probabilities->shape()));
    RETURN_IF_ERROR(CheckElements(*loss_grad, labels.loss_shape(), "the gradient"));
    ZerosLike(*probabilities, *grad);
    const AroundAxis& around = labels.around();
    return ForEachLane(grad->dtype(), around, [&]<typename T>(T, int64_t lane) {
      const Lane<T> p(*probabilities, around, lane);
      const Lane<T> dx(*grad, around, lane);
      const T dy = loss_grad->data<T>()[lane];
      if (through_softmax && !labels.IsIgnored(lane)) {
        for (int64_t i = 0; i < around.size; ++i) dx[i] = dy * p[i];
      }
      labels.ForEachClass<T>(lane, [&](int64_t i, T weight) {
        if (weight != 0) dx[i] -= through_softmax ? weight * dy : weight * dy / p[i];
      });
    });
  };
}

Kernel SoftmaxCrossEntropyGradient(Binder& op) {
  const Tensor* softmax = op.Input("Softmax");
  const Tensor* loss_grad = op.Input("Loss@GRAD");
  // Paddle sends no gradient back through the op's Softmax output.
  op.Ignore({"Loss", "Softmax@GRAD"});
  const bool use_softmax = op.Bool("use_softmax", true);
  return CrossEntropyGradient(op, softmax, loss_grad, use_softmax, op.Output("Logits@GRAD"));
}

// `cross_entropy2` also keeps the shape and each label's probability, for its gradient.
Kernel CrossEntropy(Binder& op) {
  const Tensor* x = op.Input("X");
  Tensor* loss = op.Output("Y");
  Tensor* x_shape = op.Output("XShape");
  Tensor* matched = op.Output("MatchX");
  return [=, labels = Labels(op)]() mutable {
    RETURN_IF_ERROR(labels.Read(x->shape()));
    RETURN_IF_ERROR(labels.ComputeLoss(*x, *loss));
    ForwardShape::Record(*x, *x_shape, ForwardShape::kLast);
    ZerosLike(*loss, *matched);
    return ForEachLane(x->dtype(), labels.around(), [&]<typename T>(T, int64_t lane) {
      const Lane<T> p(*x, labels.around(), lane);
      labels.ForEachClass<T>(lane, [&](int64_t i, T) { matched->data<T>()[lane] = p[i]; });
    });
  };
}

Kernel CrossEntropyGradientFromInput(Binder& op) {
  const Tensor* x = op.Input("X");
  const Tensor* loss_grad = op.Input("Y@GRAD");
  return CrossEntropyGradient(op, x, loss_grad, false, op.Output("X@GRAD"));
}

Kernel CrossEntropyGradientFromMatches(Binder& op) {
  const ForwardShape x_shape(op, ForwardShape::kLast);
  const Tensor* matched = op.Input("MatchX");
  const Tensor* loss_grad = op.Input("Y@GRAD");
  Tensor* grad = op.Output("X@GRAD");
  return [=, labels = Labels(op)]() mutable {
    RETURN_IF_ERROR(labels.Read(x_shape.get()));
    RETURN_IF_ERROR(CheckElements(*matched, labels.loss_shape(), "'MatchX'"));
    RETURN_IF_ERROR(CheckElements(*loss_grad, labels.loss_shape(), "the gradient"));
    grad->Resize(matched->dtype(), x_shape.get());
    grad->SetToZero();
    return ForEachLane(grad->dtype(), labels.around(), [&]<typename T>(T, int64_t lane) {
      const Lane<T> dx(*grad, labels.around(), lane);
      labels.ForEachClass<T>(lane, [&](int64_t i, T) {
        dx[i] = -loss_grad->data<T>()[lane] / matched->data<T>()[lane];
      });
    });
  };
}

}  // namespace

void AddSoftmaxOps(OpTable& ops) {
  ops.insert({{"softmax", Softmax<false>},
              {"softmax_grad", SoftmaxGradient<false>},
              {"log_softmax", Softmax<true>},
              {"log_softmax_grad", SoftmaxGradient<true>},
              {"softmax_with_cross_entropy", SoftmaxCrossEntropy},
              {"softmax_with_cross_entropy_grad", SoftmaxCrossEntropyGradient},
              {"cross_entropy", CrossEntropy},
              {"cross_entropy_grad", CrossEntropyGradientFromInput},
              {"cross_entropy2", CrossEntropy},
              {"cross_entropy_grad2", CrossEntropyGradientFromMatches}});
}

}  // namespace blockmap
