#include "cli/heap.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

namespace blockmap::cli {

// A walk over a large program waits mostly for page faults and TLB misses. glibc asks for huge
// pages only through the environment, so this grows the heap, marks it and keeps it.
void ExpectHeap([[maybe_unused]] size_t bytes) {
#ifdef __GLIBC__
  constexpr size_t kMinWorthIt = size_t{64} << 20U;
  if (bytes < kMinWorthIt) return;
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
  mallopt(M_MXFAST, 0);  // Merges freed chunks at once, while they are in the cache.
  void* heap = nullptr;
  if (posix_memalign(&heap, sysconf(_SC_PAGESIZE), bytes) != 0) return;
  madvise(heap, bytes, MADV_HUGEPAGE);
  std::free(heap);
#endif
}

}  // namespace blockmap::cli
