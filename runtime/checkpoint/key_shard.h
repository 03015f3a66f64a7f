// One virtual shard of a hashed table, as a checkpoint stores it. docs/checkpoints.md defines it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace blockmap::checkpoint {

struct KeyCounts {
  int64_t rows = 0;
  int64_t waiting = 0;  // Keys that are not admitted yet.

  int64_t keys() const { return rows + waiting; }
};

// A view of its bytes, which are aligned for int64. The keys with rows come first.
class KeyShard {
 public:
  // `row_bytes` is of all columns.
  static int64_t Bytes(KeyCounts counts, int64_t row_bytes) {
    return 16 * counts.keys() + (counts.rows * row_bytes + 7) / 8 * 8;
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
