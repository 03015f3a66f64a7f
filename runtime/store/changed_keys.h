// Remembers which keys of a hashed block have changed since its last checkpoint.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "runtime/checkpoint/key_shard.h"
#include "runtime/store/eviction_policy.h"

namespace blockmap::update {

// It keeps lists, since a search of the index for them would pause training for many steps. A
// `shard` is counted within the block, and different threads may work on different shards.
class ChangedKeys {
 public:
  using Entry = KeyIndex::Entry;
  struct Key {
    int64_t code;
    checkpoint::Presence earlier;  // In the checkpoint.
  };

  // `eviction` must outlive it.
  ChangedKeys(const EvictionPolicy& eviction, int64_t shards)
      : eviction_(eviction), shards_(shards) {}

  // Forgets all changes. It notes later ones only if they are `wanted`.
  void Restart(bool wanted);
  // False if it was not started, or so much has changed that it has given up.
  bool is_complete() const { return is_complete_.load(std::memory_order_relaxed); }
  int64_t steps() const { return eviction_.step() - first_step_; }
  // A key may count more than once.
  int64_t Count() const;

  // Call it before the key's entry, which may be empty, is changed or removed.
  void Note(int64_t shard, const KeyIndex& index, const Entry& entry) {
    if (is_complete() && !IsTouchedSinceStart(entry)) Add(shard, index, entry);
  }
  // For a shard that has just been loaded. Keys are gone at once if their job had a longer
  // evict_after.
  void NoteLoaded(int64_t shard, const KeyIndex& index);
  // Each key once, in the order of their codes. It adds those that have expired, and that no sweep
  // has removed yet.
  std::vector<Key> Take(int64_t shard, const KeyIndex& index);

 private:
  bool IsTouchedSinceStart(const Entry& entry) const {
    return !entry.is_empty() && static_cast<int32_t>(entry.last_step - first_step_) > 0;
  }
  void Add(int64_t shard, const KeyIndex& index, const Entry& entry);

  const EvictionPolicy& eviction_;
  const int64_t shards_;
  uint32_t first_step_ = 0;
  std::atomic<bool> is_complete_ = false;
  std::vector<std::vector<Key>> lists_;
};

}  // namespace blockmap::update
