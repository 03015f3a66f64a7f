#include "runtime/store/changed_keys.h"

#include <algorithm>
#include <utility>

namespace blockmap::update {
namespace {

using checkpoint::Presence;

Presence PresenceOf(const KeyIndex::Entry& entry) {
  return entry.has_row() ? Presence::kHasRow : Presence::kWaiting;
}

}  // namespace

void ChangedKeys::Restart(bool wanted) {
  lists_.clear();
  lists_.resize(wanted ? shards_ : 0);
  first_step_ = eviction_.step();
  is_complete_ = wanted;
}

int64_t ChangedKeys::Count() const {
  int64_t count = 0;
  for (const std::vector<Key>& list : lists_) count += std::ssize(list);
  return count;
}

void ChangedKeys::Add(int64_t shard, const KeyIndex& index, const Entry& entry) {
  // All shards fill at one pace. The spare keys keep a small one from deciding by chance.
  constexpr int64_t kSpareKeys = 64;
  std::vector<Key>& list = lists_[shard];
  const bool was_saved = !entry.is_empty() && !eviction_.WasExpiredAt(first_step_, entry);
  list.push_back({entry.code, was_saved ? PresenceOf(entry) : Presence::kAbsent});
  if (std::ssize(list) > index.size() / 2 + kSpareKeys) is_complete_ = false;
}

void ChangedKeys::NoteLoaded(int64_t shard, const KeyIndex& index) {
  if (!is_complete() || eviction_.sweep_period() == 0) return;
  for (const Entry& entry : index.entries()) {
    if (!entry.is_empty() && eviction_.IsExpired(entry)) {
      lists_[shard].push_back({entry.code, PresenceOf(entry)});
    }
  }
}

std::vector<ChangedKeys::Key> ChangedKeys::Take(int64_t shard, const KeyIndex& index) {
  std::vector<Key> keys = std::exchange(lists_[shard], {});
  for (const Entry& entry :
       index.entries().first(eviction_.sweep_period() == 0 ? 0 : index.entries().size())) {
    if (eviction_.IsExpired(entry) && !entry.is_empty() &&
        !eviction_.WasExpiredAt(first_step_, entry)) {
      keys.push_back({entry.code, PresenceOf(entry)});
    }
  }
  // Only a key's first note knows what it was in the checkpoint.
  std::ranges::stable_sort(keys, {}, &Key::code);
  const auto is_same = [](const Key& a, const Key& b) { return a.code == b.code; };
  keys.erase(std::unique(keys.begin(), keys.end(), is_same), keys.end());
  return keys;
}

}  // namespace blockmap::update
