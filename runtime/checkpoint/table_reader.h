// Reads a checkpoint's hashed table a virtual shard at a time, whatever layout saved it, and with
// its changes applied.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "runtime/checkpoint/key_shard.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/checkpoint/row_set.h"

namespace blockmap::checkpoint {

class TableReader {
 public:
  // `manifest` must outlive it, and have the `table`.
  TableReader(const std::filesystem::path& checkpoint, const Manifest& manifest,
              const SavedTable& table)
      : reader_(checkpoint, manifest), manifest_(manifest), table_(table) {}

  // These read the changes, and no other rows.
  absl::StatusOr<KeyCounts> Count(int64_t shard);
  absl::StatusOr<KeyCounts> CountAll();
  // The result holds until the next call. Each of its keys belongs to that shard.
  absl::StatusOr<KeyShard> Read(int64_t shard);

  // These give only the first `columns`.
  absl::StatusOr<RowSet> ReadRows(int64_t shard, size_t columns);
  // `changes` are the last of those at the shard.
  absl::StatusOr<RowSet> ReadChanges(int64_t shard, std::span<const Change* const> changes,
                                     size_t columns);

 private:
  // Where the shards of a piece lie.
  struct Layout {
    std::vector<KeyCounts> counts;
    std::vector<int64_t> positions;
  };
  // The last that some changes say of a key, and what the key was before the first of them.
  struct Mention {
    KeyShard shard;
    int64_t index;
    int64_t later_steps;
    Presence earlier;
  };
  using Mentions = absl::flat_hash_map<int64_t, Mention>;

  const Piece& PieceOf(int64_t shard) const;
  std::vector<const Change*> UnmergedChangesAt(int64_t shard) const;
  absl::StatusOr<const Layout*> LayoutOf(const Piece& piece, bool is_change);
  absl::StatusOr<KeyShard> ReadStored(const Piece& piece, bool is_change, int64_t shard);
  absl::StatusOr<Mentions> Collect(int64_t shard, std::span<const Change* const> changes);
  KeyShard Pack(std::span<const Mention> keys);
  RowSet RowsOf(std::span<const Mention> keys, size_t columns) const;

  Reader reader_;
  const Manifest& manifest_;
  const SavedTable& table_;
  std::map<const Piece*, Layout> layouts_;
  std::deque<std::vector<int64_t>> memory_;  // Of the shards that the last call has read or made.
};

}  // namespace blockmap::checkpoint
