#include "runtime/memory/usage.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "runtime/memory/cgroup.h"
#include "runtime/memory/kernel_figures.h"

namespace blockmap {
namespace {

std::atomic<int64_t> tensor_bytes = 0;
std::atomic<int64_t> peak_tensor_bytes = 0;

int64_t OwnBytes(const char* label) {
  return NumberAfter(label, "/proc/self/status").value_or(0) * 1024;
}

}  // namespace

void CountTensorBytes(int64_t bytes) {
  const int64_t now = tensor_bytes.fetch_add(bytes, std::memory_order_relaxed) + bytes;
  int64_t peak = peak_tensor_bytes.load(std::memory_order_relaxed);
  while (now > peak && !peak_tensor_bytes.compare_exchange_weak(peak, now)) {
  }
}

int64_t PeakTensorBytes() { return peak_tensor_bytes.load(std::memory_order_relaxed); }

// getrusage would count the memory of whatever started this process, since its peak outlives exec.
int64_t PeakResidentBytes() { return OwnBytes("VmHWM:"); }

int64_t ResidentBytes() { return OwnBytes("VmRSS:"); }

int64_t AvailableBytes() {
  // A process that is out of open files reads no figure, and must not take that for full memory.
  constexpr int64_t kUnknown = std::numeric_limits<int64_t>::max();
  const std::optional<int64_t> kibibytes = NumberAfter("MemAvailable:", "/proc/meminfo");
  return std::min(kibibytes ? *kibibytes * 1024 : kUnknown,
                  CgroupAvailableBytes().value_or(kUnknown));
}

}  // namespace blockmap
