// The GPU's copies of the host's arrays, in one pool.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/kernels/gpu.h"

namespace blockmap::kernels {

class GpuArrays {
 public:
  // Any two arrays must be either the same or disjoint.
  void Upload(Gpu& gpu, std::span<const std::span<std::byte>> arrays);

  // Returns the GPU's address for a host address within an array, and null for any other.
  std::byte* Find(const void* address) const;
  // The array that starts at `address`.
  std::span<const std::byte> ArrayAt(const void* address) const { return EntryOf(address)->host; }
  MemoryPeaks bytes() const { return bytes_; }

 private:
  struct Entry {
    std::span<const std::byte> host;
    int64_t offset;
  };

  const Entry* EntryOf(const void* address) const;

  std::vector<Entry> entries_;  // By address.
  std::shared_ptr<std::byte> pool_;
  MemoryPeaks bytes_;
};

}  // namespace blockmap::kernels
