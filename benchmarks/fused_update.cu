// The fused update of 4 gradients that lie in the GPU's memory, against a copy within that memory.
// scripts/cuda builds it.
#include <cuda_runtime.h>

#include "benchmarks/fused_adam.h"
#include "runtime/kernels/cuda/cuda_gpu.h"

int main() {
  using namespace blockmap;
  std::string why_not;
  const std::unique_ptr<kernels::Gpu> gpu = kernels::OpenCudaGpu(why_not);
  if (gpu == nullptr) {
    std::printf("skipped: %s\n", why_not.c_str());
    return 77;
  }
  constexpr int kGradients = 4;
  // As many bytes as the update reads and writes.
  constexpr int64_t kCopiedBytes = 5 * benchmark::kArrayBytes;
  std::vector<float> memory((benchmark::kStateArrays + kGradients) * benchmark::kElements);
  const std::shared_ptr<std::byte> from = gpu->Allocate(kCopiedBytes);
  const std::shared_ptr<std::byte> to = gpu->Allocate(kCopiedBytes);
  const auto copy = [&] {
    cudaMemcpyAsync(to.get(), from.get(), kCopiedBytes, cudaMemcpyDeviceToDevice);
    cudaDeviceSynchronize();
  };
  const bool is_right = benchmark::CompareWithCopy(*kernels::MakeGpuDevice(*gpu), memory.data(),
                                                   kGradients, copy, kCopiedBytes);
  return is_right ? 0 : 1;
}
