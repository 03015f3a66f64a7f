#include <cuda_runtime.h>

#include <array>
#include <functional>

#include "runtime/kernels/cuda/cuda_gpu.h"
#include "runtime/kernels/gpu_threads.h"

namespace blockmap::kernels {
namespace {

// Four groups on a multiprocessor leave a thread 64 registers, and two leave it 128.
template <typename Work>
constexpr int kMinResidentGroups = std::is_same_v<Work, GpuUpdateOf<float>> ? 4 : 2;

template <typename Work>
__global__ void __launch_bounds__(kGpuGroupThreads, kMinResidentGroups<Work>)
    RunThreads(const Work work, int64_t threads) {
  const int64_t thread = int64_t{blockIdx.x} * kGpuGroupThreads + threadIdx.x;
  if (thread < threads) RunThread(work, thread);
}

// CUDA keeps a current GPU for each thread, and a thread that has chosen none would start a context
// on GPU 0. Any of a pserver's threads may call, so every call chooses first.
class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int index) : index_(index) {}

  ~CudaGpu() override {
    for (const cudaStream_t stream : streams_) {
      if (stream != nullptr && cudaSetDevice(index_) == cudaSuccess) cudaStreamDestroy(stream);
    }
  }

  const std::string& failure() const override { return failure_; }

  std::shared_ptr<std::byte> Allocate(size_t bytes) override {
    void* memory = nullptr;
    if (!Select() || !Check(cudaMalloc(&memory, bytes), "get GPU memory", bytes)) return nullptr;
    return {static_cast<std::byte*>(memory), Deleter(cudaFree)};
  }

  std::shared_ptr<std::byte> AllocatePinned(size_t bytes) override {
    void* memory = nullptr;
    if (!Select() || !Check(cudaMallocHost(&memory, bytes), "get pinned memory", bytes)) {
      return nullptr;
    }
    return {static_cast<std::byte*>(memory), Deleter(cudaFreeHost)};
  }

  // Memory that the system will not pin is still copied, only more slowly.
  std::shared_ptr<void> Pin(std::span<std::byte> memory) override {
    if (!Select()) return nullptr;
    if (cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterDefault) == cudaSuccess) {
      return {memory.data(), Deleter(cudaHostUnregister)};
    }
    cudaGetLastError();
    return nullptr;
  }

  void CopyIn(int stream, std::byte* to, std::span<const std::byte> from) override {
    Copy(stream, to, from, cudaMemcpyHostToDevice);
  }
  void CopyOut(int stream, std::byte* to, std::span<const std::byte> from) override {
    Copy(stream, to, from, cudaMemcpyDeviceToHost);
  }
  void Zero(int stream, std::span<std::byte> memory) override {
    if (!EnsureStream(stream)) return;
    Check(cudaMemsetAsync(memory.data(), 0, memory.size(), streams_[stream]), "clear GPU memory");
  }
  void Launch(int stream, const GpuWork& work) override {
    std::visit([&](const auto& each) { Start(stream, each); }, work);
  }
  // It waits even after a failure, since copies that are under way use the caller's memory.
  void Finish(int stream) override {
    if (streams_[stream] == nullptr) return;
    Check(cudaSetDevice(index_), "use the GPU");
    Check(cudaStreamSynchronize(streams_[stream]), "run on the GPU");
  }

 private:
  bool IsOk() const { return failure_.empty(); }
  bool Select() { return IsOk() && Check(cudaSetDevice(index_), "use the GPU"); }

  std::function<void(void*)> Deleter(cudaError_t (*release)(void*)) const {
    return [index = index_, release](void* memory) {
      cudaSetDevice(index);
      release(memory);
    };
  }

  bool Check(cudaError_t error, const char* purpose, size_t bytes = 0) {
    if (error != cudaSuccess && IsOk()) {
      const std::string size = bytes == 0 ? "" : " (" + std::to_string(bytes) + " bytes)";
      failure_ = std::string("cannot ") + purpose + size + ": " + cudaGetErrorString(error);
      if (error == cudaErrorUnsupportedPtxVersion) {
        failure_ += "; the driver is older than nvcc, so build with -DBLOCKMAP_CUDA_PORTABLE=ON";
      }
    }
    return error == cudaSuccess;
  }

  // The driver may have to compile a kernel, or find that it cannot. That must not wait for a step.
  template <typename... Work>
  bool LoadKernels(std::type_identity<std::variant<Work...>> /*kinds*/) {
    cudaFuncAttributes unused;
    return (Check(cudaFuncGetAttributes(&unused, RunThreads<Work>), "load a kernel") && ...);
  }

  bool EnsureStream(int stream) {
    if (!Select() || streams_[stream] != nullptr) return IsOk();
    return LoadKernels(std::type_identity<GpuWork>()) &&
           Check(cudaStreamCreateWithFlags(&streams_[stream], cudaStreamNonBlocking),
                 "start work on the GPU");
  }

  void Copy(int stream, std::byte* to, std::span<const std::byte> from, cudaMemcpyKind kind) {
    if (!EnsureStream(stream)) return;
    Check(cudaMemcpyAsync(to, from.data(), from.size(), kind, streams_[stream]),
          "copy between host and GPU");
  }

  template <typename Work>
  void Start(int stream, const Work& work) {
    if (!EnsureStream(stream)) return;
    const auto groups = static_cast<unsigned>((work.threads() - 1) / kGpuGroupThreads + 1);
    RunThreads<<<groups, kGpuGroupThreads, 0, streams_[stream]>>>(work, work.threads());
    Check(cudaGetLastError(), "launch a kernel");
  }

  const int index_;
  std::string failure_;
  std::array<cudaStream_t, kStreams> streams_{};
};

}  // namespace

std::unique_ptr<Gpu> OpenCudaGpu(std::string& why_not, int local_rank) {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess && count > 0) {
    return std::make_unique<CudaGpu>(GpuOfPserver(local_rank, count));
  }
  why_not = std::string("no GPU with a driver was found; CUDA says: ") + cudaGetErrorString(error);
  return nullptr;
}

}  // namespace blockmap::kernels
