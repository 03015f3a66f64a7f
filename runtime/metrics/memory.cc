#include "runtime/metrics/memory.h"

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <string>

namespace blockmap {
namespace {

std::atomic<int64_t> tensor_bytes = 0;
std::atomic<int64_t> peak_tensor_bytes = 0;

// 0 if the file or the word is not there.
int64_t NumberAfter(const char* label, const std::filesystem::path& path) {
  std::ifstream file(path);
  std::string word;
  while (file >> word && word != label) {
  }
  int64_t number = 0;
  file >> number;
  return number;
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
int64_t PeakResidentBytes() { return NumberAfter("VmHWM:", "/proc/self/status") * 1024; }

int64_t ResidentBytes() { return NumberAfter("VmRSS:", "/proc/self/status") * 1024; }

int64_t AvailableBytes() {
  int64_t available = NumberAfter("MemAvailable:", "/proc/meminfo") * 1024;
  std::ifstream groups("/proc/self/cgroup");
  std::string line;
  while (std::getline(groups, line) && !line.starts_with("0::/")) {
  }
  if (!groups) return available;
  const std::filesystem::path root = "/sys/fs/cgroup";
  for (std::filesystem::path group = line.substr(4);; group = group.parent_path()) {
    if (int64_t limit = 0; std::ifstream(root / group / "memory.max") >> limit) {
      const std::filesystem::path figures = root / group / "memory.stat";
      available =
          std::min(available, limit - NumberAfter("anon", figures) - NumberAfter("shmem", figures));
    }
    if (group.empty()) return available;
  }
}

}  // namespace blockmap
