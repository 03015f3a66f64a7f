#include "runtime/store/key_index.h"

#include <cmath>
#include <utility>

#include "plan/keys.h"

namespace blockmap::update {
namespace {

constexpr double kGrowth = 1.5;
constexpr int kPhases = 256;
static_assert(sizeof(KeyIndex::Entry) * kGrowth * 5 / 4 <= kIndexBytes);

}  // namespace

KeyIndex::KeyIndex(int64_t shard)
    : min_capacity_(static_cast<float>(
          4 * std::pow(kGrowth, static_cast<double>(shard % kPhases) / kPhases))) {}

void KeyIndex::Reserve(int64_t keys) {
  double capacity = min_capacity_;
  while (!HasRoomFor(keys, static_cast<int64_t>(capacity))) capacity *= kGrowth;
  const std::vector<Entry> old =
      std::exchange(entries_, std::vector<Entry>(static_cast<size_t>(capacity)));
  for (const Entry& entry : old) {
    if (!entry.is_empty()) entries_[SlotOf(entry.code)] = entry;
  }
}

void KeyIndex::RemoveIf(absl::FunctionRef<bool(const Entry&)> should_remove, OnRemoval on_removal) {
  const uint32_t before = size_;
  for (Entry& entry : entries_) {
    if (entry.is_empty() || !should_remove(entry)) continue;
    on_removal(entry);
    entry = {};
    --size_;
  }
  // A probe stops at an empty slot, so the remaining keys must be rehashed.
  if (size_ != before) Reserve(size_);
}

}  // namespace blockmap::update
