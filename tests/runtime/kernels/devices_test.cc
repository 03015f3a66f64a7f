// Every way to run a kernel gives the bits of every other.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "runtime/kernels/cuda/cuda_gpu.h"
#include "tests/support/device_cases.h"
#include "tests/support/emulated_gpu.h"

namespace blockmap::test {
namespace {

using kernels::Device;
using kernels::MakeCpuDevice;
using kernels::MakeGpuDevice;

class OneInstructionSet final : public Device {
 public:
  explicit OneInstructionSet(int64_t target) : target_(target) {}

  std::optional<kernels::Fault> Run(std::span<const kernels::Task> tasks,
                                    std::span<kernels::ExactSum> totals) override {
    hwy::SetSupportedTargetsForTest(target_);
    const std::optional<kernels::Fault> fault = cpu_->Run(tasks, totals);
    hwy::SetSupportedTargetsForTest(0);
    return fault;
  }

 private:
  int64_t target_;
  std::unique_ptr<Device> cpu_ = MakeCpuDevice(1);
};

TEST(Devices, EveryInstructionSetOnOneThreadAgreesWithTheBestOnThree) {
  const std::unique_ptr<Device> best = MakeCpuDevice(3);
  for (const int64_t target : {HWY_AVX2, HWY_STATIC_TARGET}) {
    if ((hwy::SupportedTargets() & target) == 0) continue;
    OneInstructionSet other(target);
    for (int seed = 0; seed < kDeviceCaseSeeds; ++seed) {
      ASSERT_EQ(FirstDifference(*best, other, seed), "") << hwy::TargetName(target);
    }
  }
}

// Small batches, so that tasks are cut and all streams are used.
TEST(Devices, TheGpusCodeAgreesWithTheCpuWhenEmulated) {
  const std::unique_ptr<Device> cpu = MakeCpuDevice(1);
  for (int seed = 0; seed < kDeviceCaseSeeds; ++seed) {
    EmulatedGpu gpu;
    ASSERT_EQ(FirstDifference(*cpu, *MakeGpuDevice(gpu, int64_t{1024} << seed % 11), seed), "");
  }
}

TEST(Devices, PserversTakeGpusFromTheLastDownAndThenShareThem) {
  EXPECT_EQ(kernels::GpuOfPserver(0, 4), 3);
  EXPECT_EQ(kernels::GpuOfPserver(3, 4), 0);
  EXPECT_EQ(kernels::GpuOfPserver(4, 4), 3);
  EXPECT_EQ(kernels::GpuOfPserver(2, 1), 0);
}

TEST(Devices, CudaAgreesWithTheCpu) {
  std::string why_not;
  const std::unique_ptr<kernels::Gpu> gpu = kernels::OpenCudaGpu(why_not);
  if (gpu == nullptr) GTEST_SKIP() << why_not;
  const std::unique_ptr<Device> cpu = MakeCpuDevice(1);
  for (int seed = 0; seed < kDeviceCaseSeeds; ++seed) {
    ASSERT_EQ(FirstDifference(*cpu, *MakeGpuDevice(*gpu, int64_t{1024} << seed % 11), seed, 1e-4),
              "");
  }
}

}  // namespace
}  // namespace blockmap::test
