#include "runtime/reading/row_layer.h"

#include <algorithm>
#include <utility>

namespace blockmap::reading {
namespace {

constexpr std::byte kNoRow{};

}  // namespace

const std::byte* const RowLayer::kRemoved = &kNoRow;

RowLayer::Shard& RowLayer::ShardAt(int64_t shard) {
  shards_.resize(Hashing::kShards);
  return shards_[shard];
}

std::vector<int64_t> RowLayer::CodesIn(int64_t shard) const {
  std::vector<int64_t> codes;
  if (empty()) return codes;
  for (const auto& each : shards_[shard].slots) codes.push_back(each.first);
  return codes;
}

void RowLayer::Reserve(int64_t shard, int64_t rows) {
  Shard& own = ShardAt(shard);
  own.slots.reserve(own.slots.size() + rows);
  own.rows.reserve(own.rows.size() + rows * row_bytes_);
}

void RowLayer::Set(int64_t code, const std::byte* row) {
  Shard& shard = ShardAt(ShardOfCode(code));
  const auto [found, is_new] = shard.slots.try_emplace(code, -1);
  size_ += is_new ? 1 : 0;
  int32_t& slot = found->second;
  if (row == kRemoved) {
    if (slot >= 0) shard.free_slots.push_back(std::exchange(slot, -1));
    return;
  }
  if (slot < 0 && !shard.free_slots.empty()) {
    slot = shard.free_slots.back();
    shard.free_slots.pop_back();
  } else if (slot < 0) {
    // A vector would double, and all shards would do so together.
    const size_t bytes = shard.rows.size() + row_bytes_;
    if (bytes > shard.rows.capacity()) shard.rows.reserve(bytes + bytes / 8);
    slot = static_cast<int32_t>(std::ssize(shard.rows) / row_bytes_);
    shard.rows.resize(bytes);
  }
  std::copy_n(row, row_bytes_, shard.rows.data() + slot * row_bytes_);
}

void RowLayer::Erase(int64_t code) {
  Set(code, kRemoved);
  shards_[ShardOfCode(code)].slots.erase(code);
  --size_;
}

void RowLayer::Clear(int64_t shard) {
  if (empty()) return;
  size_ -= std::ssize(std::exchange(shards_[shard], {}).slots);
  if (empty()) shards_ = std::vector<Shard>();
}

}  // namespace blockmap::reading
