// Arithmetic on shapes: axes, broadcasting, and walking two arrays in step.
#pragma once

#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace blockmap {

// Paddle's tensors have at most nine dimensions, so these stay off the heap.
using Dims = absl::InlinedVector<int64_t, 9>;

inline Dims ToDims(std::span<const int64_t> shape) { return {shape.begin(), shape.end()}; }

// Of some dimensions of a tensor.
int64_t Product(std::span<const int64_t> dims);

// Counts a negative axis from the end. A 0-d tensor has the axes 0 and -1, which both give 0.
absl::StatusOr<int> ResolveAxis(int64_t axis, int rank);

// A tensor seen as [outer, size, inner], where `size` is that of one axis.
struct AroundAxis {
  int axis = 0;
  int64_t outer = 1;
  int64_t size = 1;
  int64_t inner = 1;

  // A lane is the `size` elements along the axis, `inner` apart.
  int64_t lanes() const { return outer * inner; }
  int64_t LaneStart(int64_t lane) const { return lane / inner * size * inner + lane % inner; }
};
absl::StatusOr<AroundAxis> SplitAtAxis(std::span<const int64_t> shape, int64_t axis);

// Consecutive elements of a result, and the elements of two operands that go with them.
struct Run {
  int64_t count = 1;
  int64_t out = 0;
  int64_t x = 0;
  int64_t y = 0;
  int64_t x_step = 0;
  int64_t y_step = 0;
};

// A result's shape, and how far each of two operands moves for a step along each of its axes.
struct Walk {
  Dims shape;
  Dims x_strides;
  Dims y_strides;

  // In the result's order, with runs as long as the strides allow.
  void ForEachRun(absl::FunctionRef<void(const Run&)> visit) const;
};

// Those of a row-major array, but 0 for a dimension of 1.
Dims BroadcastStrides(std::span<const int64_t> shape);

// Paddle's rule: the operand of lower rank starts at `axis` of the other. With -1 they end
// together, as in NumPy.
absl::StatusOr<Walk> Broadcast(std::span<const int64_t> x, std::span<const int64_t> y,
                               int64_t axis = -1);

}  // namespace blockmap
