#pragma once

#include <memory>
#include <string>

#include "runtime/kernels/gpu.h"

namespace blockmap::kernels {

// Trainers take a host's GPUs from the first one up, so its pservers take them from the last down.
constexpr int GpuOfPserver(int local_rank, int gpus) { return gpus - 1 - local_rank % gpus; }

// That one of the GPUs which CUDA_VISIBLE_DEVICES leaves, or else null and the reason in `why_not`.
// It takes no memory of any GPU until it is used.
std::unique_ptr<Gpu> OpenCudaGpu(std::string& why_not, int local_rank = 0);

}  // namespace blockmap::kernels
