// Decides which keys of a hashed table are dropped, because they are idle or their shard is full.
#pragma once

#include <cstdint>

#include "blockmap/block_map.h"
#include "runtime/store/key_index.h"

namespace blockmap::update {

// A key that has been idle for too long counts as absent from that step on, although a sweep frees
// its memory only some steps later. So no result depends on when the sweep comes.
//
// Several threads may call the const methods at once, each on a different index.
class EvictionPolicy {
 public:
  using Entry = KeyIndex::Entry;

  explicit EvictionPolicy(const Hashing& rules);

  // The number of steps that have ended. It may wrap, since only differences matter.
  uint32_t step() const { return step_; }
  void EndStep() { ++step_; }
  void set_step(uint32_t step) { step_ = step; }

  // It is -1 for a key that the current step has touched.
  int32_t IdleSteps(const Entry& entry) const {
    return static_cast<int32_t>(step_ - entry.last_step);
  }
  bool IsExpired(const Entry& entry) const { return WasExpiredAt(step_, entry); }
  bool WasExpiredAt(uint32_t step, const Entry& entry) const {
    return max_idle_steps_ != 0 && static_cast<int32_t>(step - entry.last_step) >= max_idle_steps_;
  }
  bool IsLive(const Entry& entry) const { return !entry.is_empty() && !IsExpired(entry); }

  // Each shard is swept once in this many steps. It is 0 if keys never expire.
  int64_t sweep_period() const;
  int64_t max_shard_keys() const { return max_shard_keys_; }
  bool IsOverCap(const KeyIndex& index) const { return index.size() > max_shard_keys_; }

  void RemoveExpired(KeyIndex& index, KeyIndex::OnRemoval on_removal) const;
  // The index must be over the cap.
  void EvictLeastRecent(KeyIndex& index, KeyIndex::OnRemoval on_removal) const;

 private:
  int64_t max_idle_steps_;
  int64_t max_shard_keys_;
  uint32_t step_ = 0;
};

}  // namespace blockmap::update
