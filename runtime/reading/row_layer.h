// Rows of a table that lie in this process's own memory, found by their codes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "plan/keys.h"

namespace blockmap::reading {

// It is cut into virtual shards, so that it grows a little at a time and never by a second copy.
class RowLayer {
 public:
  // Stands for a row that is gone, and so hides those of the layers below.
  static const std::byte* const kRemoved;

  explicit RowLayer(int64_t row_bytes) : row_bytes_(row_bytes) {}

  bool empty() const { return size_ == 0; }
  // These two need a layer that is not empty.
  void Prefetch(int64_t code) const { shards_[ShardOfCode(code)].slots.prefetch(code); }
  // Null if the layer says nothing of the code.
  const std::byte* Find(int64_t code) const {
    const Shard& shard = shards_[ShardOfCode(code)];
    const auto found = shard.slots.find(code);
    if (found == shard.slots.end()) return nullptr;
    return found->second < 0 ? kRemoved : shard.rows.data() + found->second * row_bytes_;
  }
  // Also those that are removed, in no order.
  std::vector<int64_t> CodesIn(int64_t shard) const;

  // For a shard that is about to get so many more rows.
  void Reserve(int64_t shard, int64_t rows);
  // `row` may be kRemoved.
  void Set(int64_t code, const std::byte* row);
  void Erase(int64_t code);
  void Clear(int64_t shard);

 private:
  struct Shard {
    absl::flat_hash_map<int64_t, int32_t> slots;  // -1 for kRemoved.
    std::vector<std::byte> rows;
    std::vector<int32_t> free_slots;
  };

  Shard& ShardAt(int64_t shard);

  const int64_t row_bytes_;
  int64_t size_ = 0;
  std::vector<Shard> shards_;  // None while it is empty.
};

}  // namespace blockmap::reading
