// The fused update of 2 gradients against memcpy, on as many threads.
#include <cstring>
#include <thread>

#include "absl/strings/numbers.h"
#include "benchmarks/fused_adam.h"
#include "runtime/memory/mapping.h"

int main(int argc, char** argv) {
  using namespace blockmap;
  using benchmark::kArrayBytes;
  int threads = 0;
  if (argc != 2 || !absl::SimpleAtoi(argv[1], &threads) || threads < 1) {
    std::fputs("usage: fused_update THREADS\n", stderr);
    return 2;
  }
  constexpr int kGradients = 2;
  // As many bytes as the update reads and writes.
  constexpr int64_t kCopiedBytes = 4 * kArrayBytes;
  const Mapping memory =
      Mapping::Private((benchmark::kStateArrays + kGradients) * kArrayBytes).value();
  const Mapping from = Mapping::Private(kCopiedBytes).value();
  const Mapping to = Mapping::Private(kCopiedBytes).value();
  std::memset(from.data(), 1, kCopiedBytes);
  const auto copy = [&] {
    const int64_t share = kCopiedBytes / threads;
    std::vector<std::jthread> copiers;
    for (int64_t start = 0; start + share <= kCopiedBytes; start += share) {
      copiers.emplace_back(
          [&, start] { std::memcpy(to.data() + start, from.data() + start, share); });
    }
  };
  const bool is_right = benchmark::CompareWithCopy(*kernels::MakeCpuDevice(threads),
                                                   reinterpret_cast<float*>(memory.data()),
                                                   kGradients, copy, kCopiedBytes);
  return is_right ? 0 : 1;
}
