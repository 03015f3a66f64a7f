// The driver calls that the GPU device needs. CUDA implements them, and so does a test's emulator.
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

// A stream does its work in order, in the background and in parallel with the other streams.
class Gpu {
 public:
  static constexpr int kStreams = 3;

  virtual ~Gpu() = default;

  // The first thing that went wrong. Allocations are then null, and other calls do nothing.
  virtual const std::string& failure() const = 0;

  virtual std::shared_ptr<std::byte> Allocate(size_t bytes) = 0;
  virtual std::shared_ptr<std::byte> AllocatePinned(size_t bytes) = 0;
  virtual std::shared_ptr<void> Pin(std::span<std::byte> memory) = 0;

  virtual void CopyIn(int stream, std::byte* to, std::span<const std::byte> from) = 0;
  virtual void CopyOut(int stream, std::byte* to, std::span<const std::byte> from) = 0;
  virtual void Zero(int stream, std::span<std::byte> memory) = 0;
  virtual void Launch(int stream, const GpuWork& work) = 0;
  // Waits for all that the stream was given.
  virtual void Finish(int stream) = 0;
};

// `gpu` must outlive the result. A batch moves about `batch_bytes` to it.
std::unique_ptr<Device> MakeGpuDevice(Gpu& gpu, int64_t batch_bytes = int64_t{8} << 20);

}  // namespace blockmap::kernels
