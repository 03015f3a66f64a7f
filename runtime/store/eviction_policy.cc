#include "runtime/store/eviction_policy.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "runtime/store/row_allocator.h"

namespace blockmap::update {

EvictionPolicy::EvictionPolicy(const Hashing& rules)
    : max_idle_steps_(rules.evict_after),
      max_shard_keys_(rules.max_bytes == 0 ? RowAllocator::kMaxRows
                                           : rules.max_bytes / rules.key_bytes / Hashing::kShards) {
}

// With this period, expired keys add at most about a quarter to the memory of the live ones.
int64_t EvictionPolicy::sweep_period() const {
  constexpr int64_t kMinPeriod = 8;
  return max_idle_steps_ == 0 ? 0 : std::max(max_idle_steps_ / 4, kMinPeriod);
}

void EvictionPolicy::RemoveExpired(KeyIndex& index, KeyIndex::OnRemoval on_removal) const {
  if (max_idle_steps_ == 0) return;
  index.RemoveIf([&](const Entry& entry) { return IsExpired(entry); }, on_removal);
}

void EvictionPolicy::EvictLeastRecent(KeyIndex& index, KeyIndex::OnRemoval on_removal) const {
  // The code breaks ties, so that the choice does not depend on the order of the entries.
  const auto age = [&](const Entry& entry) { return std::pair(IdleSteps(entry), entry.code); };
  std::vector<std::pair<int32_t, int64_t>> ages;
  ages.reserve(index.size());
  for (const Entry& entry : index.entries()) {
    if (!entry.is_empty()) ages.push_back(age(entry));
  }
  // It frees a sixteenth of the cap too, so that the shard is not full again in the next step.
  const auto first_evicted = ages.begin() + (max_shard_keys_ - max_shard_keys_ / 16);
  std::ranges::nth_element(ages, first_evicted);
  index.RemoveIf([&](const Entry& entry) { return age(entry) >= *first_evicted; }, on_removal);
}

}  // namespace blockmap::update
