// The little that the GPU device needs of a driver. CUDA gives it, and so can a test without a GPU.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <variant>

#include "runtime/kernels/device.h"
#include "runtime/kernels/gpu_launch.h"

namespace blockmap::kernels {

using GpuWork = std::variant<GpuUpdateOf<float>, GpuUpdateOf<double>, GpuSums, GpuGather>;

// A lane does its work in order and in the background, beside the other lanes.
class Gpu {
 public:
  static constexpr int kLanes = 3;

  virtual ~Gpu() = default;

  // The first thing that went wrong. Allocations are then null, and other calls do nothing.
  virtual const std::string& failure() const = 0;

  virtual std::shared_ptr<std::byte> Allocate(size_t bytes) = 0;
  virtual std::shared_ptr<std::byte> AllocatePinned(size_t bytes) = 0;
  virtual std::shared_ptr<void> Pin(std::span<std::byte> memory, bool read_only) = 0;

  virtual void CopyIn(int lane, std::byte* to, std::span<const std::byte> from) = 0;
  virtual void CopyOut(int lane, std::byte* to, std::span<const std::byte> from) = 0;
  virtual void Zero(int lane, std::span<std::byte> memory) = 0;
  virtual void Launch(int lane, const GpuWork& work) = 0;
  // Waits for all that the lane was given.
  virtual void Finish(int lane) = 0;
};

// `gpu` must outlive the result. A batch moves about `batch_bytes` to it.
std::unique_ptr<Device> MakeGpuDevice(Gpu& gpu, int64_t batch_bytes = int64_t{8} << 20);

}  // namespace blockmap::kernels
