// Ops that keep the elements and change the shape or their order.
#include <algorithm>
#include <cstring>

#include "absl/algorithm/container.h"
#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

using ShapeRule = std::function<absl::StatusOr<Dims>(std::span<const int64_t>)>;

absl::Status CopyAs(const Tensor& from, std::span<const int64_t> shape, Tensor& to) {
  if (ElementCount(shape) != from.elements()) {
    return BadInput("it cannot give ", ShapeText(from.shape()), " the shape ", ShapeText(shape));
  }
  to.Resize(from.dtype(), shape);
  absl::c_copy(from.bytes(), to.data<std::byte>());
  return absl::OkStatus();
}

// A size of 0 is that of the same axis before, and one of -1 is whatever is left.
ShapeRule Reshape(Binder& op) {
  return [argument = op.List("shape", {"ShapeTensor", "Shape"}),
          sizes = Shape()](std::span<const int64_t> old) mutable -> absl::StatusOr<Dims> {
    RETURN_IF_ERROR(argument.Get(sizes));
    Dims shape = ToDims(sizes);
    for (size_t i = 0; i < std::min(shape.size(), old.size()); ++i) {
      if (shape[i] == 0) shape[i] = old[i];
    }
    if (auto* open = std::ranges::find(shape, -1); open != shape.end()) {
      *open = 1;
      const int64_t known = ElementCount(shape).value_or(0);
      *open = known > 0 && Product(old) % known == 0 ? Product(old) / known : -1;
    }
    return shape;
  };
}

// An axis whose size is not 1 stays.
ShapeRule Squeeze(Binder& op) {
  return [axes = op.Ints("axes"),
          scalar = op.ScalarShape("Out")](std::span<const int64_t> old) -> absl::StatusOr<Dims> {
    absl::InlinedVector<bool, 9> chosen(old.size() + 1, axes.empty());
    for (const int64_t axis : axes) {
      ASSIGN_OR_RETURN(const int index, ResolveAxis(axis, static_cast<int>(old.size())));
      chosen[index] = true;
    }
    Dims shape;
    for (size_t i = 0; i < old.size(); ++i) {
      if (!chosen[i] || old[i] != 1) shape.push_back(old[i]);
    }
    return shape.empty() ? ToDims(scalar) : shape;
  };
}

ShapeRule Unsqueeze(Binder& op) {
  return [argument = op.List("axes", {"AxesTensorList", "AxesTensor"}),
          axes = Shape()](std::span<const int64_t> old) mutable -> absl::StatusOr<Dims> {
    RETURN_IF_ERROR(argument.Get(axes));
    Dims shape = ToDims(old);
    for (const int64_t axis : axes) {
      ASSIGN_OR_RETURN(const int index, ResolveAxis(axis, static_cast<int>(shape.size()) + 1));
      shape.insert(shape.begin() + index, 1);
    }
    return shape;
  };
}

ShapeRule FlattenToMatrix(Binder& op) {
  return [axis = op.Int("axis", 1)](std::span<const int64_t> old) -> absl::StatusOr<Dims> {
    if (axis < 0 || axis > std::ssize(old)) return BadInput("its input has no axis ", axis);
    return Dims{Product(old.first(axis)), Product(old.subspan(axis))};
  };
}

ShapeRule FlattenRange(Binder& op) {
  return [start = op.Int("start_axis", 1),
          stop = op.Int("stop_axis", 1)](std::span<const int64_t> old) -> absl::StatusOr<Dims> {
    if (old.empty()) return Dims{1};
    ASSIGN_OR_RETURN(const int first, ResolveAxis(start, static_cast<int>(old.size())));
    ASSIGN_OR_RETURN(const int last, ResolveAxis(stop, static_cast<int>(old.size())));
    if (last < first) return BadInput("its 'stop_axis' comes before its 'start_axis'");
    Dims shape = ToDims(old);
    shape[first] = Product(old.subspan(first, last - first + 1));
    shape.erase(shape.begin() + first + 1, shape.begin() + last + 1);
    return shape;
  };
}

template <ShapeRule (*kMakeRule)(Binder&)>
Kernel ChangeShape(Binder& op) {
  const Tensor* x = op.Input("X");
  const ShapeRule rule = kMakeRule(op);
  Tensor* out = op.Output("Out");
  Tensor* x_shape = op.Output("XShape");
  return [=] {
    ASSIGN_OR_RETURN(const Dims shape, rule(x->shape()));
    ForwardShape::Record(*x, *x_shape);
    return CopyAs(*x, shape, *out);
  };
}

Kernel RestoreShape(Binder& op) {
  const ForwardShape x_shape(op);
  const Tensor* out_grad = op.Input("Out@GRAD");
  op.Ignore({"Out", "Shape", "ShapeTensor", "AxesTensor", "AxesTensorList", "shape", "axes", "axis",
             "start_axis", "stop_axis"});
  Tensor* x_grad = op.Output("X@GRAD");
  return [=] { return CopyAs(*out_grad, x_shape.get(), *x_grad); };
}

// A view of some elements of a tensor, of any type.
struct View {
  Dims shape;
  Dims strides;
  int64_t start = 0;

  explicit View(std::span<const int64_t> whole)
      : shape(ToDims(whole)), strides(BroadcastStrides(whole)) {}

  enum Direction { kGather, kScatter };
  void Copy(Direction direction, const Tensor& whole, const Tensor& packed) const {
    const int64_t bytes = DataTypeBytes(whole.dtype());
    Walk{shape, strides, Dims(shape.size(), 0)}.ForEachRun([&](const Run& run) {
      const int64_t together = run.x_step == 1 ? run.count : 1;
      for (int64_t i = 0; i < run.count; i += together) {
        auto* from = whole.data<std::byte>() + (start + run.x + i * run.x_step) * bytes;
        auto* to = packed.data<std::byte>() + (run.out + i) * bytes;
        if (direction == kScatter) std::swap(from, to);
        std::memcpy(to, from, together * bytes);
      }
    });
  }
};

class Transposition {
 public:
  static constexpr const char* kInput = "X";
  explicit Transposition(Binder& op) : axes_(op.Ints("axis")) {}

  absl::StatusOr<View> Of(std::span<const int64_t> shape) const {
    const View whole(shape);
    View view = whole;
    absl::InlinedVector<bool, 9> used(shape.size(), false);
    bool is_permutation = axes_.size() == shape.size();
    for (size_t i = 0; i < shape.size() && is_permutation; ++i) {
      ASSIGN_OR_RETURN(const int axis, ResolveAxis(axes_[i], static_cast<int>(shape.size())));
      is_permutation = !std::exchange(used[axis], true);
      view.shape[i] = whole.shape[axis];
      view.strides[i] = whole.strides[axis];
    }
    if (is_permutation) return view;
    return BadInput(ShapeText(axes_), " is no order of the axes of ", ShapeText(shape));
  }

 private:
  std::vector<int64_t> axes_;
};

class Slicing {
 public:
  static constexpr const char* kInput = "Input";
  explicit Slicing(Binder& op)
      : axes_(op.Ints("axes")),
        starts_argument_(op.List("starts", {"StartsTensor", "StartsTensorList"})),
        ends_argument_(op.List("ends", {"EndsTensor", "EndsTensorList"})),
        dropped_(op.Ints("decrease_axis")),
        scalar_shape_(op.ScalarShape("Out")) {
    op.Ignore({"infer_flags"});
  }

  absl::StatusOr<View> Of(std::span<const int64_t> shape) {
    RETURN_IF_ERROR(starts_argument_.Get(starts_));
    RETURN_IF_ERROR(ends_argument_.Get(ends_));
    if (starts_.size() != axes_.size() || ends_.size() != axes_.size() || shape.empty()) {
      return BadInput("it needs a dimension, a start and an end for each of its axes");
    }
    View view(shape);
    absl::InlinedVector<bool, 9> drops(shape.size(), false);
    for (size_t i = 0; i < axes_.size(); ++i) {
      ASSIGN_OR_RETURN(const int axis, ResolveAxis(axes_[i], static_cast<int>(shape.size())));
      const int64_t size = view.shape[axis];
      const auto place = [&](int64_t at) {
        return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size);
      };
      drops[axis] = std::ranges::count(dropped_, axes_[i]) > 0;
      // Python's x[-1] arrives as the range from -1 to 0.
      const bool is_last = drops[axis] && starts_[i] == -1 && ends_[i] == 0;
      view.start += place(starts_[i]) * view.strides[axis];
      view.shape[axis] =
          std::max<int64_t>((is_last ? size : place(ends_[i])) - place(starts_[i]), 0);
      if (drops[axis] && view.shape[axis] != 1) {
        return BadInput("it drops axis ", axis, ", of which it does not take exactly one index");
      }
    }
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (!drops[axis]) continue;
      view.shape.erase(view.shape.begin() + axis);
      view.strides.erase(view.strides.begin() + axis);
    }
    if (view.shape.empty()) view.shape = view.strides = ToDims(scalar_shape_);
    return view;
  }

 private:
  std::vector<int64_t> axes_;
  ListArgument starts_argument_;
  ListArgument ends_argument_;
  std::vector<int64_t> dropped_;
  Shape scalar_shape_;
  std::vector<int64_t> starts_;
  std::vector<int64_t> ends_;
};

template <typename Rule>
Kernel Gather(Binder& op) {
  const Tensor* x = op.Input(Rule::kInput);
  Tensor* out = op.Output("Out");
  Tensor* x_shape = op.Output("XShape");
  return [=, rule = Rule(op)]() mutable {
    ASSIGN_OR_RETURN(const View view, rule.Of(x->shape()));
    ForwardShape::Record(*x, *x_shape);
    out->Resize(x->dtype(), view.shape);
    view.Copy(View::kGather, *x, *out);
    return absl::OkStatus();
  };
}

absl::Status Scatter(const absl::StatusOr<View>& view, std::span<const int64_t> shape,
                     const Tensor& out_grad, Tensor& x_grad) {
  RETURN_IF_ERROR(view.status());
  RETURN_IF_ERROR(CheckElements(out_grad, view->shape, "the gradient"));
  x_grad.Resize(out_grad.dtype(), shape);
  x_grad.SetToZero();
  view->Copy(View::kScatter, x_grad, out_grad);
  return absl::OkStatus();
}

Kernel TransposeGradient(Binder& op) {
  const ForwardShape x_shape(op);
  const Tensor* out_grad = op.Input("Out@GRAD");
  Tensor* x_grad = op.Output("X@GRAD");
  return [=, rule = Transposition(op)] {
    return Scatter(rule.Of(x_shape.get()), x_shape.get(), *out_grad, *x_grad);
  };
}

Kernel SliceGradient(Binder& op) {
  const Tensor* x = op.Input("Input");
  const Tensor* out_grad = op.Input("Out@GRAD");
  Tensor* x_grad = op.Output("Input@GRAD");
  return [=, rule = Slicing(op)]() mutable {
    return Scatter(rule.Of(x->shape()), x->shape(), *out_grad, *x_grad);
  };
}

Kernel ShapeOf(Binder& op) {
  const Tensor* x = op.Input("Input");
  Tensor* out = op.Output("Out");
  return [=] {
    out->Resize(proto::VarType::INT32, Dims{x->rank()});
    absl::c_copy(x->shape(), out->data<int32_t>());
    return absl::OkStatus();
  };
}

}  // namespace

void AddReshapeOps(OpTable& ops) {
  ops.insert({{"reshape", ChangeShape<Reshape>},
              {"reshape_grad", RestoreShape},
              {"reshape2", ChangeShape<Reshape>},
              {"reshape2_grad", RestoreShape},
              {"squeeze2", ChangeShape<Squeeze>},
              {"squeeze2_grad", RestoreShape},
              {"unsqueeze2", ChangeShape<Unsqueeze>},
              {"unsqueeze2_grad", RestoreShape},
              {"flatten2", ChangeShape<FlattenToMatrix>},
              {"flatten2_grad", RestoreShape},
              {"flatten_contiguous_range", ChangeShape<FlattenRange>},
              {"flatten_contiguous_range_grad", RestoreShape},
              {"transpose2", Gather<Transposition>},
              {"transpose2_grad", TransposeGradient},
              {"slice", Gather<Slicing>},
              {"slice_grad", SliceGradient},
              {"shape", ShapeOf}});
}

}  // namespace blockmap
