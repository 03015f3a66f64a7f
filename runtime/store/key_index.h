// The keys of one virtual shard of a hashed table, in a hash table with linear probing.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"

namespace blockmap::update {

class KeyIndex {
 public:
  struct Entry {
    int64_t code = 0;
    uint32_t last_step = 0;  // The last step that gave the key a gradient.
    // One number holds three cases, to keep an entry at 16 bytes: 0 for an empty entry, 1 plus the
    // row for an admitted key, and minus the sightings for a key that waits for admission.
    int32_t state = 0;

    bool is_empty() const { return state == 0; }
    bool has_row() const { return state > 0; }
    int32_t row() const { return state - 1; }
    void set_row(int32_t row) { state = row + 1; }
    // How many steps have brought a waiting key a gradient. It is 0 for any other entry.
    int32_t sightings() const { return state < 0 ? -state : 0; }
    void set_sightings(int32_t sightings) { state = -sightings; }
  };

  // All shards fill at the same pace. `shard` staggers the sizes at which their indexes grow, so
  // that no single step has to rehash them all.
  explicit KeyIndex(int64_t shard);

  int64_t size() const { return size_; }
  // All slots, including the empty ones.
  std::span<const Entry> entries() const { return entries_; }

  // A probe often runs on into the next cache line.
  void Prefetch(int64_t code) const {
    const Entry* const home = entries_.data() + HomeSlotOf(code);
    __builtin_prefetch(home);
    __builtin_prefetch(home + 3);
    asm volatile("");  // GCC drops a call of a function that does nothing but prefetch.
  }
  // Returns an empty entry if the key is absent.
  Entry Find(int64_t code) const { return entries_.empty() ? Entry() : entries_[SlotOf(code)]; }
  // Returns null if the key is absent.
  Entry* FindMutable(int64_t code) {
    if (entries_.empty()) return nullptr;
    Entry& entry = entries_[SlotOf(code)];
    return entry.is_empty() ? nullptr : &entry;
  }
  // A new entry is still empty, and the caller must give it a row or sightings. Adding a key may
  // move all entries.
  Entry& FindOrAdd(int64_t code) {
    if (!HasRoomFor(size_ + 1, std::ssize(entries_))) Reserve(size_ + 1);
    Entry& entry = entries_[SlotOf(code)];
    size_ += entry.is_empty() ? 1 : 0;
    entry.code = code;
    return entry;
  }
  // Rehashes into the smallest capacity that holds `keys`, which may be less than it has now.
  void Reserve(int64_t keys);
  using OnRemoval = absl::FunctionRef<void(const Entry&)>;
  void RemoveIf(absl::FunctionRef<bool(const Entry&)> should_remove, OnRemoval on_removal);

 private:
  static bool HasRoomFor(int64_t keys, int64_t capacity) { return keys * 5 <= capacity * 4; }

  // The code is hashed again, because codes arrive in order and would otherwise cluster in an
  // index that is still growing.
  size_t HomeSlotOf(int64_t code) const {
    return (static_cast<uint64_t>(code) * 0x9E3779B97F4A7C15 >> 32) * entries_.size() >> 32;
  }
  size_t SlotOf(int64_t code) const {
    size_t slot = HomeSlotOf(code);
    while (!entries_[slot].is_empty() && entries_[slot].code != code) {
      if (++slot == entries_.size()) slot = 0;
    }
    return slot;
  }

  std::vector<Entry> entries_;
  uint32_t size_ = 0;
  float min_capacity_;
};

}  // namespace blockmap::update
