// Random initializers and dropout. An element's value follows from the seed, the variable's name
// and the element's place in the whole variable, so it is the same however the variable is cut.
#include "plan/random.h"

#include <algorithm>

#include "base/hash.h"
#include "runtime/executor/executor.h"
#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

// As in Paddle, an op with a seed of its own draws the same numbers in every step.
class RandomKey {
 public:
  RandomKey(const Binder& op, const std::string& variable, uint64_t own_seed)
      : first_(StableHash(variable, own_seed != 0 ? own_seed : op.seed())),
        step_(own_seed != 0 ? nullptr : &StepNumberIn(op.scope())) {}

  uint64_t get() const {
    const int64_t step = step_ == nullptr ? 0 : *step_->data<int64_t>();
    return step == 0 ? first_ : SequenceHash().Add(first_).Add(step).value();
  }

 private:
  uint64_t first_;
  const Tensor* step_;
};

Kernel Draw(Binder& op, Tensor* out) {
  const absl::StatusOr<Distribution> distribution = Distribution::Of(
      op.op().type, [&](const char* name, double otherwise) { return op.Float(name, otherwise); });
  if (!distribution.ok()) op.Refuse(distribution.status());
  const Distribution from_fraction = distribution.value_or(Distribution());
  const ListArgument sizes = op.List("shape", {"ShapeTensor", "ShapeTensorList"});
  const DataType dtype = op.Type("dtype").value_or(proto::VarType::FP32);
  const auto own_seed = static_cast<uint64_t>(op.Int("seed", 0));
  const std::string whole = op.String("blockmap_variable");
  const auto offset = static_cast<uint64_t>(op.Int("blockmap_offset", 0));
  const RandomKey key(op, whole.empty() ? op.op().Output("Out") : whole, own_seed);
  return [=, shape = Shape()]() mutable {
    RETURN_IF_ERROR(sizes.Get(shape));
    RETURN_IF_ERROR(CheckIsShape(shape));
    out->Resize(dtype, shape);
    const uint64_t this_key = key.get();
    return VisitFloat(dtype, [&]<typename T>(T) {
      T* values = out->data<T>();
      for (int64_t i = 0, count = out->elements(); i < count; ++i) {
        values[i] = static_cast<T>(from_fraction(RandomFraction(this_key, offset + i)));
      }
    });
  };
}

Kernel Uniform(Binder& op) {
  Tensor* out = op.Output("Out");
  const Kernel draw = Draw(op, out);
  // The transpiler leaves a variable with a diagonal whole.
  return [=, count = op.Int("diag_num", 0), step = op.Int("diag_step", 0),
          value = op.Float("diag_val", 1)] {
    RETURN_IF_ERROR(draw());
    if (count <= 0) return absl::OkStatus();
    if (step < 0 || step >= out->elements() || count - 1 > (out->elements() - 1) / (step + 1)) {
      return BadInput("its 'diag_num' and 'diag_step' reach beyond ", ShapeText(out->shape()));
    }
    return VisitFloat(out->dtype(), [&]<typename T>(T) {
      for (int64_t i = 0; i < count; ++i) out->data<T>()[i * (step + 1)] = static_cast<T>(value);
    });
  };
}

Kernel Gaussian(Binder& op) { return Draw(op, op.Output("Out")); }

// Dropout scales either what it keeps while training, or everything when it is evaluated.
struct DropoutRule {
  explicit DropoutRule(Binder& op)
      : probability(op.Float("dropout_prob", 0.5)),
        is_test(op.Bool("is_test", false)),
        own_seed(op.Bool("fix_seed", false) ? op.Int("seed", 0) : 0) {
    op.Ignore({"seed"});
    const std::string kind = op.String("dropout_implementation");
    if (!(probability >= 0 && probability <= 1)) {
      op.Refuse(BadInput("its attribute 'dropout_prob' is not between 0 and 1"));
    } else if (kind == "upscale_in_train") {
      factor = is_test || probability == 1 ? 1 : 1 / (1 - probability);
    } else if (kind.empty() || kind == "downgrade_in_infer") {
      factor = is_test ? 1 - probability : 1;
    } else {
      op.Refuse(BadInput("its 'dropout_implementation' ", Quote(kind), " is not implemented"));
    }
  }

  absl::Status Apply(const Tensor& from, const Tensor& mask, Tensor& to) const {
    RETURN_IF_ERROR(CheckElements(mask, from.shape(), "the mask"));
    ResizeLike(from, to);
    return VisitFloat(from.dtype(), [&]<typename T>(T) {
      std::transform(from.data<T>(), from.data<T>() + from.elements(), mask.data<uint8_t>(),
                     to.data<T>(), [scale = static_cast<T>(factor)](T value, uint8_t kept) {
                       return kept != 0 ? value * scale : 0;
                     });
    });
  }

  double probability;
  bool is_test;
  uint64_t own_seed;
  double factor = 1;
};

Kernel Dropout(Binder& op) {
  const Tensor* x = op.Input("X");
  const DropoutRule rule(op);
  const RandomKey random_key(op, op.op().Output("Out"), rule.own_seed);
  Tensor* out = op.Output("Out");
  Tensor* mask = op.Output("Mask");
  return [=] {
    const uint64_t key = random_key.get();
    mask->Resize(proto::VarType::UINT8, x->shape());
    auto* kept = mask->data<uint8_t>();
    for (int64_t i = 0, count = x->elements(); i < count; ++i) {
      kept[i] = rule.is_test || RandomFraction(key, i) >= rule.probability ? 1 : 0;
    }
    return rule.Apply(*x, *mask, *out);
  };
}

Kernel DropoutGradient(Binder& op) {
  const Tensor* out_grad = op.Input("Out@GRAD");
  const Tensor* mask = op.Input("Mask", kOwnType);
  const DropoutRule rule(op);
  Tensor* x_grad = op.Output("X@GRAD");
  return [=] { return rule.Apply(*out_grad, *mask, *x_grad); };
}

}  // namespace

void AddRandomOps(OpTable& ops) {
  ops.insert({{"dropout", Dropout},
              {"dropout_grad", DropoutGradient},
              {"uniform_random", Uniform},
              {"gaussian_random", Gaussian},
              {"truncated_gaussian_random", Gaussian}});
}

}  // namespace blockmap
