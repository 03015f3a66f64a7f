#include "runtime/kernels/gpu_arrays.h"

#include <algorithm>

#include "base/round_up.h"

namespace blockmap::kernels {
namespace {

constexpr int64_t kArrayAlignment = 256;

constexpr auto kStartOf = [](const auto& entry) -> const void* { return entry.host.data(); };

}  // namespace

void GpuArrays::Upload(Gpu& gpu, std::span<const std::span<std::byte>> arrays) {
  for (const std::span<std::byte> array : arrays) entries_.push_back({array, 0});
  std::ranges::sort(entries_, {}, kStartOf);
  const auto same = [](const Entry& a, const Entry& b) { return kStartOf(a) == kStartOf(b); };
  entries_.erase(std::unique(entries_.begin(), entries_.end(), same), entries_.end());
  for (Entry& entry : entries_) {
    entry.offset = bytes_.reserved_bytes;
    bytes_.reserved_bytes += RoundUp(std::ssize(entry.host), kArrayAlignment);
    bytes_.allocated_bytes += std::ssize(entry.host);
  }
  if (entries_.empty()) return;
  pool_ = gpu.Allocate(bytes_.reserved_bytes);
  if (pool_ == nullptr) return entries_.clear();
  for (const Entry& entry : entries_) gpu.CopyIn(0, pool_.get() + entry.offset, entry.host);
  gpu.Finish(0);
}

const GpuArrays::Entry* GpuArrays::EntryOf(const void* address) const {
  const auto after = std::ranges::upper_bound(entries_, address, {}, kStartOf);
  if (after == entries_.begin()) return nullptr;
  const Entry& entry = *(after - 1);
  return std::less<const void*>()(address, entry.host.data() + entry.host.size()) ? &entry
                                                                                  : nullptr;
}

std::byte* GpuArrays::Find(const void* address) const {
  const Entry* entry = EntryOf(address);
  if (entry == nullptr) return nullptr;
  return pool_.get() + entry->offset +
         (static_cast<const std::byte*>(address) - entry->host.data());
}

}  // namespace blockmap::kernels
