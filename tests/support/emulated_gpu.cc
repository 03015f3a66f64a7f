#include "tests/support/emulated_gpu.h"

#include <cstring>

#include "runtime/kernels/gpu_threads.h"

namespace blockmap::test {
namespace {

// Backwards, since nothing may depend on the order.
template <typename Work>
std::function<void()> AllThreadsOf(const Work& work) {
  return [work] {
    for (int64_t thread = work.threads(); thread-- > 0;) kernels::RunThread(work, thread);
  };
}

}  // namespace

std::shared_ptr<std::byte> EmulatedGpu::Allocate(size_t bytes) {
  if ((free_bytes -= static_cast<int64_t>(bytes)) < 0) failure_ = "cannot get GPU memory";
  if (!failure_.empty()) return nullptr;
  const auto memory = std::make_shared<std::vector<std::byte>>(bytes, std::byte{0xAB});
  return {memory, memory->data()};
}

void EmulatedGpu::CopyIn(int lane, std::byte* to, std::span<const std::byte> from) {
  lanes_[lane].emplace_back([=] { std::memcpy(to, from.data(), from.size()); });
}

void EmulatedGpu::Zero(int lane, std::span<std::byte> memory) {
  lanes_[lane].emplace_back([=] { std::memset(memory.data(), 0, memory.size()); });
}

void EmulatedGpu::Launch(int lane, const kernels::GpuUpdate& update) {
  ++update_launches;
  lanes_[lane].push_back(AllThreadsOf(update));
}

void EmulatedGpu::Launch(int lane, const kernels::GpuSums& sums) {
  lanes_[lane].push_back(AllThreadsOf(sums));
}

void EmulatedGpu::Launch(int lane, const kernels::GpuGather& gather) {
  lanes_[lane].push_back(AllThreadsOf(gather));
}

void EmulatedGpu::Finish(int lane) {
  for (const std::function<void()>& work : std::exchange(lanes_[lane], {})) {
    if (failure_.empty()) work();
  }
}

}  // namespace blockmap::test
