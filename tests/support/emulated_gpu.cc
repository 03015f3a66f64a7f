#include "tests/support/emulated_gpu.h"

#include <cstring>

#include "runtime/kernels/gpu_threads.h"

namespace blockmap::test {

std::shared_ptr<std::byte> EmulatedGpu::Allocate(size_t bytes) {
  if ((free_bytes -= static_cast<int64_t>(bytes)) < 0) failure_ = "cannot get GPU memory";
  if (!failure_.empty()) return nullptr;
  const auto memory = std::make_shared<std::vector<std::byte>>(bytes, std::byte{0xAB});
  return {memory, memory->data()};
}

void EmulatedGpu::CopyIn(int stream, std::byte* to, std::span<const std::byte> from) {
  streams_[stream].emplace_back([=] { std::memcpy(to, from.data(), from.size()); });
}

void EmulatedGpu::Zero(int stream, std::span<std::byte> memory) {
  streams_[stream].emplace_back([=] { std::memset(memory.data(), 0, memory.size()); });
}

void EmulatedGpu::Launch(int stream, const kernels::GpuWork& work) {
  ++launches;
  // Backwards, since nothing may depend on the order.
  const auto run = [](const auto& each) {
    for (int64_t thread = each.threads(); thread-- > 0;) kernels::RunThread(each, thread);
  };
  streams_[stream].emplace_back([=] { std::visit(run, work); });
}

void EmulatedGpu::Finish(int stream) {
  for (const std::function<void()>& work : std::exchange(streams_[stream], {})) {
    if (failure_.empty()) work();
  }
}

}  // namespace blockmap::test
