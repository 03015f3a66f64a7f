#include "runtime/executor/shapes.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap {

int64_t Product(std::span<const int64_t> dims) {
  int64_t product = 1;
  for (const int64_t size : dims) product *= size;
  return product;
}

absl::StatusOr<int> ResolveAxis(int64_t axis, int rank) {
  const int axes = std::max(rank, 1);
  if (axis < -axes || axis >= axes) {
    return BadInput("a tensor of ", Counted(rank, "dimension"), " has no axis ", axis);
  }
  return static_cast<int>(axis < 0 ? axis + axes : axis);
}

absl::StatusOr<AroundAxis> SplitAtAxis(std::span<const int64_t> shape, int64_t axis) {
  ASSIGN_OR_RETURN(const int index, ResolveAxis(axis, static_cast<int>(shape.size())));
  if (shape.empty()) return AroundAxis{};
  return AroundAxis{index, Product(shape.first(index)), shape[index],
                    Product(shape.subspan(index + 1))};
}

void Walk::ForEachRun(absl::FunctionRef<void(const Run&)> visit) const {
  struct Axis {
    int64_t size;
    int64_t x_stride;
    int64_t y_stride;
    int64_t position;
  };
  absl::InlinedVector<Axis, 9> axes;  // Innermost first, with neighbours merged where they can be.
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] == 0) return;
    if (shape[i] == 1) continue;
    if (!axes.empty() && x_strides[i] == axes.back().x_stride * axes.back().size &&
        y_strides[i] == axes.back().y_stride * axes.back().size) {
      axes.back().size *= shape[i];
    } else {
      axes.push_back({shape[i], x_strides[i], y_strides[i], 0});
    }
  }
  if (axes.empty()) return visit(Run{});
  Run run{.count = axes[0].size, .x_step = axes[0].x_stride, .y_step = axes[0].y_stride};
  for (size_t carried = 0; carried < axes.size(); run.out += run.count) {
    visit(run);
    for (carried = 1; carried < axes.size(); ++carried) {
      Axis& axis = axes[carried];
      run.x += axis.x_stride;
      run.y += axis.y_stride;
      if (++axis.position < axis.size) break;
      run.x -= axis.x_stride * axis.size;
      run.y -= axis.y_stride * axis.size;
      axis.position = 0;
    }
  }
}

Dims BroadcastStrides(std::span<const int64_t> shape) {
  Dims strides(shape.size());
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0; stride *= shape[i]) {
    strides[i] = shape[i] == 1 ? 0 : stride;
  }
  return strides;
}

absl::StatusOr<Walk> Broadcast(std::span<const int64_t> x, std::span<const int64_t> y,
                               int64_t axis) {
  if (std::ranges::equal(x, y)) return Walk{ToDims(x), BroadcastStrides(x), BroadcastStrides(x)};
  const auto mismatch = [&] {
    return BadInput("the shapes ", ShapeText(x), " and ", ShapeText(y), " do not broadcast",
                    axis == -1 ? "" : absl::StrCat(" at axis ", axis));
  };
  const bool x_is_longer = x.size() >= y.size();
  const std::span<const int64_t> longer = x_is_longer ? x : y;
  std::span<const int64_t> shorter = x_is_longer ? y : x;
  const int64_t rank = std::ssize(longer);
  const int64_t start = axis < 0 ? rank - std::ssize(shorter) + axis + 1 : axis;
  if (start < 0 || start > rank) return mismatch();
  for (; start + std::ssize(shorter) > rank; shorter = shorter.first(shorter.size() - 1)) {
    if (shorter.back() != 1) return mismatch();
  }
  Dims padded(rank, 1);
  absl::c_copy(shorter, padded.begin() + start);
  Walk walk{ToDims(longer), BroadcastStrides(longer), BroadcastStrides(padded)};
  for (int64_t i = 0; i < rank; ++i) {
    if (longer[i] == 1) walk.shape[i] = padded[i];
    if (padded[i] != 1 && padded[i] != walk.shape[i]) return mismatch();
  }
  if (!x_is_longer) std::swap(walk.x_strides, walk.y_strides);
  return walk;
}

}  // namespace blockmap
