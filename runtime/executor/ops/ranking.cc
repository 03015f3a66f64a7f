// Ops that find the highest scores. Of equal scores the first wins, and NaN is above all others.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/executor/ops/ops.h"

namespace blockmap {
namespace {

using proto::VarType;

// Writes the first `k` of each lane, in order, and their indexes.
absl::Status Rank(const Tensor& x, const AroundAxis& around, int64_t k, bool largest,
                  std::vector<int64_t>& order, Tensor& values, Tensor& indexes) {
  if (x.rank() == 0 || k < 1 || k > around.size) {
    return BadInput("it cannot take ", k, " of ", Counted(around.size, "element"));
  }
  Dims shape = ToDims(x.shape());
  shape[around.axis] = k;
  values.Resize(x.dtype(), shape);
  indexes.Resize(VarType::INT64, shape);
  const AroundAxis result{around.axis, around.outer, k, around.inner};
  order.resize(around.size);
  return VisitNumber(x.dtype(), [&]<typename T>(T) {
    for (int64_t lane = 0; lane < around.lanes(); ++lane) {
      const T* scores = x.data<T>() + around.LaneStart(lane);
      const auto is_above = [&](int64_t a, int64_t b) {
        const T left = scores[(largest ? a : b) * around.inner];
        const T right = scores[(largest ? b : a) * around.inner];
        return left > right || (std::isnan(left) && !std::isnan(right));
      };
      std::iota(order.begin(), order.end(), 0);
      std::ranges::partial_sort(order, order.begin() + k, [&](int64_t a, int64_t b) {
        return a < b ? !is_above(b, a) : is_above(a, b);
      });
      for (int64_t i = 0; i < k; ++i) {
        const int64_t place = result.LaneStart(lane) + i * around.inner;
        values.data<T>()[place] = scores[order[i] * around.inner];
        indexes.data<int64_t>()[place] = order[i];
      }
    }
  });
}

Kernel TopK(Binder& op) {
  const Tensor* x = op.Input("X");
  const NumberArgument k = {static_cast<double>(op.Int("k", 1)),
                            op.Input("K", kOptional | kOwnType | kOneElement)};
  const int64_t axis = op.Int("axis", -1);
  const bool largest = op.Bool("largest", true);
  op.Ignore({"sorted"});  // Without it any order will do.
  Tensor* out = op.Output("Out");
  Tensor* indexes = op.Output("Indices");
  return [=, order = std::vector<int64_t>()]() mutable {
    ASSIGN_OR_RETURN(const AroundAxis around, SplitAtAxis(x->shape(), axis));
    return Rank(*x, around, ConvertNumber<int64_t>(k.get()), largest, order, *out, *indexes);
  };
}

Kernel ArgMax(Binder& op) {
  const Tensor* x = op.Input("X");
  const int64_t axis = op.Int("axis", -1);
  const bool keep = op.Bool("keepdims", false);
  const DataType dtype = op.Type("dtype").value_or(VarType::INT64);
  Tensor* out = op.Output("Out");
  return [=, scalar = op.ScalarShape("Out"), values = op.Scratch(), indexes = op.Scratch(),
          order = std::vector<int64_t>()]() mutable {
    ASSIGN_OR_RETURN(const AroundAxis around, SplitAtAxis(x->shape(), axis));
    RETURN_IF_ERROR(Rank(*x, around, 1, true, order, *values, *indexes));
    Dims shape = ToDims(indexes->shape());
    if (!keep) shape.erase(shape.begin() + around.axis);
    out->Resize(dtype, shape.empty() ? ToDims(scalar) : shape);
    return ConvertElements(VarType::INT64, indexes->data<void>(), dtype, out->data<void>(),
                           out->elements());
  };
}

Kernel Accuracy(Binder& op) {
  const Tensor* indexes = op.Input("Indices", kOwnType);
  const Tensor* label = op.Input("Label", kOwnType);
  op.Ignore({"Out"});
  Tensor* accuracy = op.Output("Accuracy");
  Tensor* correct = op.Output("Correct");
  Tensor* total = op.Output("Total");
  return [=, shape = op.ScalarShape("Accuracy"), guesses = std::vector<int64_t>(),
          labels = std::vector<int64_t>()]() mutable {
    RETURN_IF_ERROR(ReadIntegers(*indexes, guesses));
    RETURN_IF_ERROR(ReadIntegers(*label, labels));
    const int64_t samples = std::ssize(labels);
    if (indexes->rank() != 2 || indexes->shape()[0] != samples) {
      return BadInput("it needs a row of indexes for each label");
    }
    const int64_t k = indexes->shape()[1];
    double hits = 0;
    for (int64_t i = 0; i < samples; ++i) {
      hits += std::ranges::count(std::span(guesses).subspan(i * k, k), labels[i]) > 0 ? 1 : 0;
    }
    const auto store = [&](Tensor& tensor, DataType dtype, double value) {
      tensor.Resize(dtype, shape);
      tensor.set_scalar(value);
    };
    store(*accuracy, VarType::FP32, hits / static_cast<double>(std::max<int64_t>(samples, 1)));
    store(*correct, VarType::INT32, hits);
    store(*total, VarType::INT32, static_cast<double>(samples));
    return absl::OkStatus();
  };
}

}  // namespace

void AddRankingOps(OpTable& ops) {
  ops.insert({{"top_k", TopK}, {"top_k_v2", TopK}, {"arg_max", ArgMax}, {"accuracy", Accuracy}});
}

}  // namespace blockmap
