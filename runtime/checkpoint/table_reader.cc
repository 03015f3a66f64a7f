#include "runtime/checkpoint/table_reader.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"

namespace blockmap::checkpoint {
namespace {

constexpr int64_t kMaxKeysOfAShard = int64_t{1} << 31;

absl::Status Misfit(const SavedTable& table) {
  return absl::DataLossError(
      absl::StrCat("its keys of ", Quote(table.columns.front().name), " do not add up"));
}

}  // namespace

absl::Status TableReader::OpenPieceOf(int64_t shard) {
  const Piece& piece =
      *(std::ranges::upper_bound(table_.pieces, shard, {}, &Piece::offset_elements) - 1);
  if (std::exchange(piece_, nullptr) != &piece) {
    counts_.resize(piece.size_elements);
    const std::span<std::byte> head = std::as_writable_bytes(std::span(counts_));
    RETURN_IF_ERROR(reader_.ReadBytes(piece.file, piece.position, head));
    positions_ = {piece.position + std::ssize(head)};
    for (const KeyCounts counts : counts_) {
      if (std::min(counts.rows, counts.waiting) < 0 ||
          std::max(counts.rows, counts.waiting) > kMaxKeysOfAShard) {
        return Misfit(table_);
      }
      positions_.push_back(positions_.back() + KeyShard::Bytes(counts, table_.row_bytes()));
      if (positions_.back() > manifest_.files[piece.file].bytes) return Misfit(table_);
    }
  }
  piece_ = &piece;
  return absl::OkStatus();
}

absl::StatusOr<KeyCounts> TableReader::Count(int64_t shard) {
  RETURN_IF_ERROR(OpenPieceOf(shard));
  return counts_[shard - piece_->offset_elements];
}

absl::StatusOr<KeyCounts> TableReader::CountAll() {
  KeyCounts all;
  for (int64_t shard = 0; shard < Hashing::kShards; ++shard) {
    ASSIGN_OR_RETURN(const KeyCounts counts, Count(shard));
    all.rows += counts.rows;
    all.waiting += counts.waiting;
  }
  return all;
}

absl::StatusOr<KeyShard> TableReader::Read(int64_t shard) {
  ASSIGN_OR_RETURN(const KeyCounts counts, Count(shard));
  memory_.resize(KeyShard::Bytes(counts, table_.row_bytes()) / sizeof(int64_t));
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(memory_));
  RETURN_IF_ERROR(
      reader_.ReadBytes(piece_->file, positions_[shard - piece_->offset_elements], bytes));
  const KeyShard read(bytes.data(), counts);
  const auto belongs = [&](int64_t key) { return Hashing::ShardOf(key) == shard; };
  if (!std::ranges::all_of(read.keys(), belongs)) return Misfit(table_);
  return read;
}

}  // namespace blockmap::checkpoint
