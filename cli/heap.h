#pragma once

#include <cstddef>

namespace blockmap::cli {

// Advises the allocator that this thread is about to spread some `bytes` of small objects over the
// heap. It lasts until the process ends, so it is no business of the library's.
void ExpectHeap(size_t bytes);

}  // namespace blockmap::cli
