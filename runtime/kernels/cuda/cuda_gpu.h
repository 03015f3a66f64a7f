#pragma once

#include <memory>
#include <string>

#include "runtime/kernels/gpu.h"

namespace blockmap::kernels {

// The first GPU that CUDA_VISIBLE_DEVICES leaves, or else null and the reason in `why_not`. It
// takes none of the GPU's memory until it is used.
std::unique_ptr<Gpu> OpenCudaGpu(std::string& why_not);

}  // namespace blockmap::kernels
