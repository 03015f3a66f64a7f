// The keys of one virtual shard of a hashed table, by open addressing.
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
    uint32_t last_step = 0;
    int32_t place =
        0;  // 1 plus its row; or minus its sightings, if it is not admitted; 0 if empty.

    bool is_empty() const { return place == 0; }
    bool has_row() const { return place > 0; }
    int32_t row() const { return place - 1; }
  };

  // Shards fill at the same pace. They grow at different sizes, so that no step sees all grow.
  explicit KeyIndex(int64_t shard);

  int64_t size() const { return size_; }
  // With the empty ones.
  std::span<const Entry> entries() const { return entries_; }

  void Prefetch(int64_t code) const { __builtin_prefetch(entries_.data() + HomeOf(code)); }
  // An empty entry if it has none.
  Entry Find(int64_t code) const { return entries_.empty() ? Entry() : entries_[PlaceOf(code)]; }
  // The caller must give a new one a `place`.
  Entry& FindOrAdd(int64_t code) {
    if (!HasRoomFor(size_ + 1, std::ssize(entries_))) Reserve(size_ + 1);
    Entry& entry = entries_[PlaceOf(code)];
    size_ += entry.is_empty() ? 1 : 0;
    entry.code = code;
    return entry;
  }
  void Reserve(int64_t keys);
  // `goes` is asked once for each key.
  void RemoveIf(absl::FunctionRef<bool(const Entry&)> goes);

 private:
  static bool HasRoomFor(int64_t keys, int64_t capacity) { return keys * 5 <= capacity * 4; }

  // Mixed again, since codes come in order and would pile up in an index that is still growing.
  size_t HomeOf(int64_t code) const {
    return (static_cast<uint64_t>(code) * 0x9E3779B97F4A7C15 >> 32) * entries_.size() >> 32;
  }
  size_t PlaceOf(int64_t code) const {
    size_t place = HomeOf(code);
    while (!entries_[place].is_empty() && entries_[place].code != code) {
      if (++place == entries_.size()) place = 0;
    }
    return place;
  }

  std::vector<Entry> entries_;
  uint32_t size_ = 0;
  float least_capacity_;
};

}  // namespace blockmap::update
