// A GPU made of the host's memory, which runs the kernels' own code a thread at a time.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

#include "runtime/kernels/gpu.h"

namespace blockmap::test {

// A stream's work is put off until it is waited for, so that a missing wait gives a wrong result.
class EmulatedGpu final : public kernels::Gpu {
 public:
  const std::string& failure() const override { return failure_; }
  std::shared_ptr<std::byte> Allocate(size_t bytes) override;
  std::shared_ptr<std::byte> AllocatePinned(size_t bytes) override { return Allocate(bytes); }
  std::shared_ptr<void> Pin(std::span<std::byte> /*memory*/) override { return nullptr; }
  void CopyIn(int stream, std::byte* to, std::span<const std::byte> from) override;
  void CopyOut(int stream, std::byte* to, std::span<const std::byte> from) override {
    CopyIn(stream, to, from);
  }
  void Zero(int stream, std::span<std::byte> memory) override;
  void Launch(int stream, const kernels::GpuWork& work) override;
  void Finish(int stream) override;

  int64_t free_bytes = std::numeric_limits<int64_t>::max();
  int64_t launches = 0;

 private:
  std::string failure_;
  std::array<std::vector<std::function<void()>>, kStreams> streams_;
};

}  // namespace blockmap::test
