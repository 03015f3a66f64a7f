// Takes the place of cuda_gpu.cu where there is no nvcc.
#include "runtime/kernels/cuda/cuda_gpu.h"

namespace blockmap::kernels {

std::unique_ptr<Gpu> OpenCudaGpu(std::string& why_not, int /*local_rank*/) {
  why_not = "this blockmap was built without CUDA; put nvcc on the PATH and build it afresh";
  return nullptr;
}

}  // namespace blockmap::kernels
