#include "runtime/metrics/memory.h"

#include <atomic>
#include <fstream>
#include <string>

namespace blockmap {
namespace {

std::atomic<int64_t> tensor_bytes = 0;
std::atomic<int64_t> peak_tensor_bytes = 0;

}  // namespace

void CountTensorBytes(int64_t bytes) {
  const int64_t now = tensor_bytes.fetch_add(bytes, std::memory_order_relaxed) + bytes;
  int64_t peak = peak_tensor_bytes.load(std::memory_order_relaxed);
  while (now > peak && !peak_tensor_bytes.compare_exchange_weak(peak, now)) {
  }
}

int64_t PeakTensorBytes() { return peak_tensor_bytes.load(std::memory_order_relaxed); }

// getrusage would count the memory of whatever started this process, since its peak outlives exec.
int64_t PeakResidentBytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

}  // namespace blockmap
