// The CUDA kernels against the CPU's, in a small program that compute-sanitizer can run.
#include <cstdio>

#include "runtime/kernels/cuda/cuda_gpu.h"
#include "tests/support/device_cases.h"

int main() {
  namespace kernels = blockmap::kernels;
  std::string why_not;
  const std::unique_ptr<kernels::Gpu> gpu = kernels::OpenCudaGpu(why_not);
  if (gpu == nullptr) {
    std::printf("skipped: %s\n", why_not.c_str());
    return 77;
  }
  const std::unique_ptr<kernels::Device> cpu = kernels::MakeCpuDevice(1);
  int failures = 0;
  for (int seed = 0; seed < blockmap::test::kDeviceCaseSeeds; ++seed) {
    const std::string difference = blockmap::test::FirstDifference(
        *cpu, *kernels::MakeGpuDevice(*gpu, int64_t{1024} << seed % 11), seed, 1e-4);
    if (difference.empty()) continue;
    std::printf("%s\n", difference.c_str());
    ++failures;
  }
  std::printf("%d of %d cases differ\n", failures, blockmap::test::kDeviceCaseSeeds);
  return failures == 0 ? 0 : 1;
}
