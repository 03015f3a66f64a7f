// One virtual shard of a hashed table, as a checkpoint stores it. docs/checkpoints.md defines it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace blockmap::checkpoint {

// What a table has of a key.
enum class Presence : uint8_t { kAbsent, kWaiting, kHasRow };

struct KeyCounts {
  int64_t rows = 0;
  int64_t waiting = 0;  // Keys that are not admitted yet.

  int64_t keys() const { return rows + waiting; }
  void Add(Presence presence, int64_t count) {
    rows += presence == Presence::kHasRow ? count : 0;
    waiting += presence == Presence::kWaiting ? count : 0;
  }
  bool operator==(const KeyCounts&) const = default;
};

// A view of its bytes, which are aligned for int64. The keys with rows come first.
//
// A change has the same form, for only the keys that have changed. One that is gone stands among
// those that wait, with no sightings. After the rows comes what each key was before.
class KeyShard {
 public:
  // `row_bytes` is of all columns.
  static int64_t Bytes(KeyCounts counts, int64_t row_bytes, bool is_change = false) {
    return 16 * counts.keys() + (counts.rows * row_bytes + 7) / 8 * 8 +
           (is_change ? (counts.keys() + 7) / 8 * 8 : 0);
  }

  KeyShard(std::byte* bytes, KeyCounts counts) : bytes_(bytes), counts_(counts) {}

  KeyCounts counts() const { return counts_; }
  std::span<int64_t> keys() const { return ArrayAt<int64_t>(0); }
  std::span<int32_t> idle_steps() const { return ArrayAt<int32_t>(8); }
  std::span<int32_t> sightings() const { return ArrayAt<int32_t>(12); }
  // `before` is the bytes of one row of all earlier columns.
  std::byte* Column(int64_t before) const {
    return bytes_ + 16 * counts_.keys() + counts_.rows * before;
  }
  Presence PresenceOf(int64_t index) const {
    if (index < counts_.rows) return Presence::kHasRow;
    return sightings()[index] > 0 ? Presence::kWaiting : Presence::kAbsent;
  }
  // Only a change has it.
  Presence* EarlierPresences(int64_t row_bytes) const {
    return reinterpret_cast<Presence*>(bytes_ + Bytes(counts_, row_bytes));
  }
  std::byte* data() const { return bytes_; }

 private:
  template <typename T>
  std::span<T> ArrayAt(int64_t before) const {
    return {reinterpret_cast<T*>(bytes_ + before * counts_.keys()),
            static_cast<size_t>(counts_.keys())};
  }

  std::byte* bytes_;
  KeyCounts counts_;
};

}  // namespace blockmap::checkpoint
