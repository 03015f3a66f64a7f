#include "runtime/memory/growing_array.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/round_up.h"
#include "base/text.h"

namespace blockmap {
namespace {

constexpr int64_t kHugePageBytes = int64_t{2} << 20;
// A model may have hundreds of small arrays, and each would waste most of a huge page.
constexpr int64_t kMinBytesInHugePages = 8 * kHugePageBytes;

}  // namespace

GrowingArray::~GrowingArray() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

// Both addresses are aligned to huge pages, so that the kernel moves those whole.
absl::Status GrowingArray::Reserve(int64_t bytes) {
  if (bytes <= bytes_) return absl::OkStatus();
  bytes = RoundUp(std::max(bytes, bytes_ + bytes_ / 2), kHugePageBytes);
  const auto failure = [&] {
    const std::string cause = std::strerror(errno);
    return absl::ResourceExhaustedError("cannot get " + BytesText(bytes) + " of memory: " + cause);
  };
  void* const room = mmap(nullptr, bytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) return failure();
  const auto address = reinterpret_cast<intptr_t>(room);
  const int64_t skipped = RoundUp(address, kHugePageBytes) - address;
  std::byte* const start = static_cast<std::byte*>(room) + skipped;
  if (skipped > 0) munmap(room, skipped);
  munmap(start + bytes, kHugePageBytes - skipped);
  if (data_ != nullptr &&
      mremap(data_, bytes_, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED) {
    absl::Status status = failure();
    munmap(start, bytes);
    return status;
  }
  if (bytes >= kMinBytesInHugePages) madvise(start, bytes, MADV_HUGEPAGE);
  data_ = start;
  bytes_ = bytes;
  return absl::OkStatus();
}

}  // namespace blockmap
