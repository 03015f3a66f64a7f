// Sums and means over axes. They add in the order of the elements, floats in double precision.
#include <algorithm>

#include "plan/plan.h"
#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

using proto::VarType;

enum Kind { kSum, kMean };

struct Reduction {
  Walk walk;  // Over the input. Its `x` is the position in the result.
  Dims out_shape;
  int64_t terms = 1;  // For each element of the result.
};

// `mean` has none of these attributes, and reduces everything.
class Axes {
 public:
  explicit Axes(Binder& op)
      : axes_(op.Ints("dim")),
        all_(op.Bool("reduce_all", false) || axes_.empty()),
        keep_(op.Bool("keep_dim", false)),
        scalar_shape_(op.ScalarShape("Out")) {}

  absl::StatusOr<Reduction> Of(std::span<const int64_t> shape) const {
    const int rank = static_cast<int>(shape.size());
    absl::InlinedVector<bool, 9> reduced(rank + 1, all_);
    for (const int64_t axis : all_ ? std::span<const int64_t>() : axes_) {
      ASSIGN_OR_RETURN(const int index, ResolveAxis(axis, rank));
      reduced[index] = true;
    }
    Reduction reduction;
    Dims kept = ToDims(shape);
    for (int i = 0; i < rank; ++i) {
      if (reduced[i]) reduction.terms *= std::exchange(kept[i], 1);
      if (!reduced[i] || keep_) reduction.out_shape.push_back(kept[i]);
    }
    if (reduction.out_shape.empty()) reduction.out_shape = ToDims(scalar_shape_);
    reduction.walk = {ToDims(shape), BroadcastStrides(kept), Dims(rank, 0)};
    return reduction;
  }

 private:
  std::vector<int64_t> axes_;
  bool all_;
  bool keep_;
  Shape scalar_shape_;
};

template <Kind kKind, typename T>
void Reduce(const Reduction& reduction, const T* values, Tensor& scratch, Tensor& out) {
  using Sum = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
  scratch.Resize(VarType::FP64, reduction.out_shape);
  scratch.SetToZero();
  auto* sums = scratch.data<Sum>();
  reduction.walk.ForEachRun([&](const Run& run) {
    const T* terms = values + run.out;
    if (run.x_step == 0) {
      Sum sum = sums[run.x];
      for (int64_t i = 0; i < run.count; ++i) sum += terms[i];
      sums[run.x] = sum;
    } else {
      for (int64_t i = 0; i < run.count; ++i) sums[run.x + i] += terms[i];
    }
  });
  std::transform(sums, sums + out.elements(), out.data<T>(), [&](Sum sum) {
    if constexpr (kKind == kMean) return static_cast<T>(sum / static_cast<Sum>(reduction.terms));
    return static_cast<T>(sum);
  });
}

template <Kind kKind>
Kernel ReduceOp(Binder& op) {
  const Tensor* x = op.Input("X");
  const Axes axes(op);
  op.Ignore({"in_dtype"});
  const std::optional<DataType> asked = op.Type("out_dtype");
  // Paddle 2 sums bool and int32 as int64, and only the declaration says so.
  const Var* declared = op.DeclaredOutput("Out");
  const bool widens = declared != nullptr && declared->dtype() == VarType::INT64;
  Tensor* out = op.Output("Out");
  return [=, converted = op.Scratch(), sums = op.Scratch()] {
    ASSIGN_OR_RETURN(const Reduction reduction, axes.Of(x->shape()));
    const DataType dtype = asked.value_or(widens ? VarType::INT64 : x->dtype());
    if (dtype != x->dtype()) RETURN_IF_ERROR(Convert(*x, dtype, *converted));
    const Tensor& terms = dtype != x->dtype() ? *converted : *x;
    out->Resize(dtype, reduction.out_shape);
    const auto reduce = [&]<typename T>(T) {
      Reduce<kKind>(reduction, terms.data<T>(), *sums, *out);
    };
    return kKind == kMean ? VisitFloat(dtype, reduce) : VisitNumber(dtype, reduce);
  };
}

template <Kind kKind>
Kernel ReduceGradientOp(Binder& op) {
  const Tensor* x = op.Input("X", kOwnType);
  const Tensor* out_grad = op.Input("Out@GRAD");
  const Axes axes(op);
  op.Ignore({"Out", "in_dtype", "out_dtype"});
  Tensor* x_grad = op.Output("X@GRAD");
  return [=, grad = op.Scratch()] {
    ASSIGN_OR_RETURN(const Reduction reduction, axes.Of(x->shape()));
    RETURN_IF_ERROR(CheckElements(*out_grad, reduction.out_shape, "the gradient"));
    RETURN_IF_ERROR(Convert(*out_grad, x->dtype(), *grad));
    ResizeLike(*x, *x_grad);
    return VisitFloat(x->dtype(), [&]<typename T>(T) {
      if constexpr (kKind == kMean) {
        for (T& value : std::span(grad->data<T>(), grad->elements())) {
          value /= static_cast<T>(reduction.terms);
        }
      }
      reduction.walk.ForEachRun([&](const Run& run) {
        const T* from = grad->data<T>() + run.x;
        T* to = x_grad->data<T>() + run.out;
        run.x_step == 0 ? std::fill_n(to, run.count, *from) : std::copy_n(from, run.count, to);
      });
    });
  };
}

absl::StatusOr<double> Total(const Tensor& tensor, bool squared) {
  double total = 0;
  RETURN_IF_ERROR(VisitFloat(tensor.dtype(), [&]<typename T>(T) {
    for (const double value : std::span(tensor.data<T>(), tensor.elements())) {
      total += squared ? value * value : value;
    }
  }));
  return total;
}

Kernel SquaredNorm(Binder& op) {
  const Tensor* x = op.Input("X", kMaybeRows);
  Tensor* out = op.Output("Out");
  return [=, shape = op.ScalarShape("Out")] {
    ASSIGN_OR_RETURN(const double total, Total(*x, true));
    out->Resize(x->dtype(), shape);
    out->set_scalar(total);
    return absl::OkStatus();
  };
}

Kernel SquaredNormGradient(Binder& op) {
  const Tensor* x = op.Input("X");
  const Tensor* out_grad = op.Input("Out@GRAD", kOneElement);
  Tensor* x_grad = op.Output("X@GRAD");
  return [=] {
    ResizeLike(*x, *x_grad);
    return VisitFloat(x->dtype(), [&]<typename T>(T) {
      std::transform(x->data<T>(), x->data<T>() + x->elements(), x_grad->data<T>(),
                     [factor = 2 * *out_grad->data<T>()](T value) { return factor * value; });
    });
  };
}

// Several ops may add to one total, so whoever runs them sets it to zero before each step.
Kernel AddToTotal(Binder& op) {
  const Tensor* x = op.Input("X", kMaybeRows);
  const bool squared = op.Bool("squared", false);
  Tensor* out = op.Output("Out");
  return [=, shape = op.ScalarShape("Out")] {
    ASSIGN_OR_RETURN(const double part, Total(*x, squared));
    const double total = out->scalar() + part;
    out->Resize(x->dtype(), shape);
    out->set_scalar(total);
    return absl::OkStatus();
  };
}

}  // namespace

void AddReduceOps(OpTable& ops) {
  ops.insert({{"reduce_sum", ReduceOp<kSum>},
              {"reduce_sum_grad", ReduceGradientOp<kSum>},
              {"reduce_mean", ReduceOp<kMean>},
              {"reduce_mean_grad", ReduceGradientOp<kMean>},
              {"mean", ReduceOp<kMean>},
              {"mean_grad", ReduceGradientOp<kMean>},
              {"squared_l2_norm", SquaredNorm},
              {"squared_l2_norm_grad", SquaredNormGradient},
              {kReduceOp, AddToTotal}});
}

}  // namespace blockmap
