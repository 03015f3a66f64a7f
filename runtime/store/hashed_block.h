// A pserver's range of a hashed table's virtual shards: their keys, rows and optimizer state.
//
// A key that has been idle too long counts as absent from that step on, and its memory is taken
// back some steps later. So no result depends on when that happens.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/checkpoint/key_shard.h"
#include "runtime/memory/arenas.h"
#include "runtime/store/key_column.h"
#include "runtime/store/key_index.h"
#include "runtime/update/block_builder.h"

namespace blockmap::update {

struct HashedOptions {
  uint64_t seed = 0;
  std::optional<int64_t> most_resident_bytes;           // Of the process.
  std::function<void(const std::string& message)> log;  // May be empty.
};

// Its calls take keys as their codes, which must belong to its shards. Shards are the table's own.
class HashedBlock {
 public:
  // The first column is the table's.
  HashedBlock(const OwnedBlock& owned, std::vector<KeyColumn> columns, HashedOptions options);

  const OwnedBlock& owned() const { return owned_; }
  const std::vector<KeyColumn>& columns() const { return columns_; }
  // Makes `passes` work on the columns, which they know by the addresses `stand_ins`.
  absl::Status Bind(std::span<BlockPass> passes, std::span<const void* const> stand_ins);

  // Makes no row. An absent key reads as its first values, or as zeros if it must be admitted.
  void Gather(std::span<const int64_t> codes, std::byte* out) const;

  // Once in a step: counts a sighting of each of the ascending `codes`, and finds or makes its row.
  // One that is not admitted borrows a row until the step ends.
  absl::Status Touch(std::span<const int64_t> codes, std::vector<int64_t>& rows);
  void EndStep();
  // Not OK once a step has left it over its cap, or memory short. It is still sound, and can be
  // saved, but must not grow much more.
  const absl::Status& shortage() const { return shortage_; }
  // From any thread: what a checkpoint's snapshot adds to the process for the time being.
  void set_snapshot_bytes(int64_t bytes) { snapshot_bytes_ = bytes; }

  // Gives a key these values, by column. Where one is null a new key gets its first values.
  absl::Status Assign(int64_t code, std::span<const std::byte* const> values);
  // Follows a run of Assign or Load. Fails only if it is over its cap and may not evict.
  absl::Status EnforceCap();
  // Drops the shard's keys that are not among the ascending `codes`, waiting ones too.
  void Retain(int64_t shard, std::span<const int64_t> codes);
  // For a key that has a row.
  std::span<const std::byte> ValuesOf(int64_t code, size_t column) const;
  // Appends those that have rows, in order.
  void ListCodes(int64_t shard, std::vector<int64_t>& codes) const;

  checkpoint::KeyCounts Count(int64_t shard) const;
  // `out` has the shard's counts.
  void Save(int64_t shard, const checkpoint::KeyShard& out) const;
  absl::Status Load(int64_t shard, const checkpoint::KeyShard& saved);
  void Clear();

 private:
  using Entry = KeyIndex::Entry;
  struct Binding {
    kernels::Operand* operand;
    size_t index;  // Into `columns_`, or for a spill `spills_`.
  };

  const KeyIndex& IndexOf(int64_t shard) const { return indexes_[shard - first_shard_]; }
  KeyIndex& IndexOf(int64_t shard) { return indexes_[shard - first_shard_]; }
  // -1 for a key of the step that is being taken.
  int32_t IdleSteps(const Entry& entry) const {
    return static_cast<int32_t>(step_ - entry.last_step);
  }
  bool IsExpired(const Entry& entry) const {
    return rules_.evict_after != 0 && IdleSteps(entry) >= rules_.evict_after;
  }
  bool IsLive(const Entry& entry) const { return !entry.is_empty() && !IsExpired(entry); }
  bool Admits(int64_t code, int64_t sightings) const;
  absl::Status MakeRoom(int64_t new_rows);
  absl::Status CheckMemoryIfDue();
  int32_t TakeRow();
  void Forget(const Entry& entry);
  void NoteIfCrowded(int64_t shard);
  void RemoveExpired(KeyIndex& index);
  void EvictLeastRecent(KeyIndex& index);

  const OwnedBlock& owned_;
  const Hashing rules_;
  const int64_t first_shard_;
  const int64_t most_keys_of_a_shard_;
  const uint64_t admission_seed_;
  const HashedOptions options_;
  std::vector<KeyColumn> columns_;
  std::vector<KeyIndex> indexes_;
  uint32_t step_ = 0;  // Those that it has ended. Only differences matter.
  int64_t rows_ = 0;   // That have ever been taken.
  int64_t added_keys_ = 0;
  int64_t added_at_next_check_ = 0;
  std::atomic<int64_t> snapshot_bytes_ = 0;
  absl::Status shortage_;
  bool has_evicted_at_cap_ = false;
  std::vector<int32_t> free_rows_;
  std::vector<int32_t> borrowed_rows_;
  std::vector<int64_t> crowded_shards_;
  std::vector<Binding> bindings_;
  std::vector<GrowingArray> spills_;
};

}  // namespace blockmap::update
