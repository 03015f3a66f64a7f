// Reads a checkpoint's hashed table a virtual shard at a time, whatever layout saved it.
#pragma once

#include "runtime/checkpoint/key_shard.h"
#include "runtime/checkpoint/reader.h"

namespace blockmap::checkpoint {

class TableReader {
 public:
  // `manifest` must outlive it, and have the `table`.
  TableReader(const std::filesystem::path& checkpoint, const Manifest& manifest,
              const SavedTable& table)
      : reader_(checkpoint, manifest), manifest_(manifest), table_(table) {}

  absl::StatusOr<KeyCounts> Count(int64_t shard);
  absl::StatusOr<KeyCounts> CountAll();
  // The result holds until the next call. Each of its keys belongs to that shard.
  absl::StatusOr<KeyShard> Read(int64_t shard);

 private:
  absl::Status OpenPieceOf(int64_t shard);

  Reader reader_;
  const Manifest& manifest_;
  const SavedTable& table_;
  const Piece* piece_ = nullptr;
  std::vector<KeyCounts> counts_;  // Of that piece's shards, like the next.
  std::vector<int64_t> positions_;
  std::vector<int64_t> memory_;
};

}  // namespace blockmap::checkpoint
