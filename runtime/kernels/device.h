// What runs kernels.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "runtime/kernels/kernel.h"

namespace blockmap::kernels {

class Device {
 public:
  virtual ~Device() = default;

  // Runs tasks whose ranges do not overlap, and adds their sums to `totals`. Returns the index of
  // a task whose combined gradient is not finite, if there is one.
  virtual std::optional<size_t> Run(std::span<const Task> tasks, std::span<ExactSum> totals) = 0;
};

// The calling thread counts as one of the `threads`.
std::unique_ptr<Device> MakeCpuDevice(int threads);

}  // namespace blockmap::kernels
