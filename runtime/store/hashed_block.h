// A pserver's range of a hashed table's virtual shards: their keys, rows and optimizer state.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/checkpoint/key_shard.h"
#include "runtime/kernels/thread_pool.h"
#include "runtime/memory/arenas.h"
#include "runtime/store/admission_policy.h"
#include "runtime/store/eviction_policy.h"
#include "runtime/store/key_column.h"
#include "runtime/store/key_index.h"
#include "runtime/store/memory_guard.h"
#include "runtime/store/saved_keys.h"
#include "runtime/store/table_counters.h"

namespace blockmap::update {

struct HashedOptions {
  uint64_t seed = 0;
  std::optional<int64_t> max_resident_bytes;             // A limit on the whole process.
  std::function<void(const std::string& message)> warn;  // May be empty.
};

// Methods take keys as their codes (see plan/keys.h), which must belong to the block's shards. A
// `shard` is numbered within the whole table.
//
// Threads: any number of threads may call the const methods at once. Any other method must run
// alone, on any thread. Large calls of Gather, Touch, EndStep and EnforceCap spread over the pool.
// One thread at a time works on a shard, so no lock is needed, and values, checkpoints and
// evictions are the same for any number of threads.
class HashedBlock {
 public:
  // The first column is the table itself. `owned` and `pool` must outlive the block.
  HashedBlock(const OwnedBlock& owned, std::vector<KeyColumn> columns, kernels::ThreadPool& pool,
              HashedOptions options);

  const OwnedBlock& owned() const { return owned_; }
  const std::vector<KeyColumn>& columns() const { return columns_; }
  const TableCounters& counters() const { return counters_; }
  // What a key without a row reads as.
  KeyInitializer UnseenKeys() const;

  // Copies the keys' rows of the table to `out`, and adds no key. An absent key reads as its
  // initial values, or as zeros if the table has an admission rule.
  void Gather(std::span<const int64_t> codes, std::byte* out) const;

  // Call it at most once in a step, with the strictly ascending `codes` that have a gradient. It
  // counts a sighting of each, and sets `rows` to the rows that it finds or makes for them. A key
  // that is not admitted yet gets a temporary row until the step ends. The columns may move.
  absl::Status Touch(std::span<const int64_t> codes, std::vector<int64_t>& rows);
  // Frees temporary rows and some expired keys, and enforces the cap.
  void EndStep();
  // Not OK once a step has left the block over its cap, or has left memory short. The block is then
  // still valid and can be saved, but must not grow much more.
  const absl::Status& shortage() const { return shortage_; }
  // Sets the memory that a checkpoint's snapshot takes for now. It may be called at any time.
  void set_snapshot_bytes(int64_t bytes) { memory_guard_.set_snapshot_bytes(bytes); }
  // While it is set, steps do not check the memory. Any thread may call this.
  void set_shares_memory(bool shares) { shares_memory_ = shares; }

  // Gives a key these values, one for each column. Where a value is null or missing, an existing
  // key keeps what it has and a new key gets its initial values.
  absl::Status Assign(int64_t code, std::span<const std::byte* const> values);
  // Call it after a series of Assign or Load. Fails only if a shard is full and may not evict.
  absl::Status EnforceCap();
  // Drops the shard's keys that are not among the ascending `codes`, admitted or not.
  void Retain(int64_t shard, std::span<const int64_t> codes);
  // The key must have a row.
  std::span<const std::byte> ValuesOf(int64_t code, size_t column) const;
  // Appends the shard's codes that have rows, in ascending order.
  void ListCodes(int64_t shard, std::vector<int64_t>& codes) const;

  checkpoint::KeyCounts Count(int64_t shard) const;
  // `out` must have the counts that Count gives.
  void Save(int64_t shard, const checkpoint::KeyShard& out) const;
  // `saved` has the first `saved_columns`, and the others get their initial values.
  absl::Status Load(int64_t shard, const checkpoint::KeyShard& saved, size_t saved_columns);
  void Clear();

  // For moving shards to another pserver while steps go on. The clock counts steps, and is the same
  // for all blocks of a job.
  uint32_t clock() const { return eviction_.step(); }
  // The keys that may have changed since that clock, or all if some have been dropped meanwhile.
  CopiedKeys Copy(int64_t shard, std::optional<uint32_t> since) const;
  // `clock` is that of the block that they were copied from.
  absl::Status Merge(int64_t shard, const checkpoint::KeyShard& keys, bool is_whole,
                     uint32_t clock);

  // These two may run beside the const methods. Restart the first with each checkpoint.
  ChangedKeys& changed_keys() { return changed_keys_; }
  // By shard. It uses up the changed keys, which must be complete.
  std::vector<SavedChange> SaveChanges();

 private:
  using Entry = KeyIndex::Entry;

  // What one thread of a parallel loop has to report to the whole block. The alignment keeps two
  // threads from writing to one cache line.
  struct alignas(64) Changes {
    int64_t added_keys = 0;
    int64_t initialized_rows = 0;
    int64_t admissions = 0;
    int64_t restarted_keys = 0;  // They had expired.
    int64_t removed_keys = 0;
    std::vector<int32_t> temporary_rows;
    std::vector<int32_t> freed_rows;
    std::vector<int64_t> full_shards;
  };

  const KeyIndex& IndexOf(int64_t shard) const { return indexes_[shard - first_shard_]; }
  KeyIndex& IndexOf(int64_t shard) { return indexes_[shard - first_shard_]; }
  absl::Status ReserveRows(int64_t new_rows);
  void NoteIfFull(int64_t shard, std::vector<int64_t>& full_shards) const;

  // Estimates the nanoseconds for `keys` lookups, if a key without a row costs `miss_cost` more.
  int64_t LookupCost(int64_t keys, int64_t miss_cost) const;
  void PrefetchEntries(std::span<const int64_t> codes, size_t first, size_t batch) const;
  void GatherRange(std::span<const int64_t> codes, std::byte* out) const;
  void TouchRange(std::span<const int64_t> codes, std::span<int64_t> rows, Changes& changes);
  void NoteChange(const Entry& entry);
  void NoteRemoval(const Entry& entry, Changes& changes);
  void InitializeRow(Entry& entry, int32_t row, Changes& changes) const;
  void SweepExpired();

  // Calls body(begin, end, changes) on the pool, and then applies the changes of all threads.
  template <typename Body>
  void ChangeInParallel(int64_t count, int64_t cost, const Body& body);

  const OwnedBlock& owned_;
  const int64_t first_shard_;
  kernels::ThreadPool& pool_;
  const std::function<void(const std::string& message)> warn_;
  const AdmissionPolicy admission_;
  EvictionPolicy eviction_;
  MemoryGuard memory_guard_;
  std::atomic<bool> shares_memory_ = false;
  ChangedKeys changed_keys_;
  mutable TableCounters counters_;

  std::vector<KeyColumn> columns_;
  std::vector<KeyIndex> indexes_;
  // By shard: the clock when keys were last dropped for another reason than their age.
  std::vector<std::optional<uint32_t>> dropped_at_;
  RowAllocator allocator_;
  std::vector<int32_t> temporary_rows_;
  std::vector<int64_t> full_shards_;  // The shards that may be over the cap.
  absl::Status shortage_;
  bool has_evicted_at_cap_ = false;

  std::vector<Changes> changes_;  // One for each thread.
  // Of the keys in the last Touch, the fraction that had no row. It only serves cost estimates.
  double miss_rate_ = 1;
  int64_t initialized_rows_ = 0;  // In the last Touch.
};

}  // namespace blockmap::update
