#include "runtime/store/hashed_block.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "runtime/kernels/rows.h"
#include "runtime/store/written_values.h"

namespace blockmap::update {
namespace {

constexpr int64_t kMaxSightings = std::numeric_limits<int32_t>::max() - 1;

// Rough nanoseconds for one key, from which the pool decides whether to wake helpers.
constexpr int64_t kFindCost = 40;
constexpr int64_t kInsertCost = 100;  // This includes the key's share of the index's growth.
constexpr int64_t kSweepCost = 20;

// Returns the first position from `position` on at which a new shard begins in the ascending codes.
int64_t NextShardBoundary(std::span<const int64_t> codes, int64_t position) {
  if (position == 0) return 0;
  const int64_t shard = ShardOfCode(codes[position - 1]);
  const auto is_in_shard = [&](int64_t code) { return ShardOfCode(code) == shard; };
  return std::partition_point(codes.begin() + position, codes.end(), is_in_shard) - codes.begin();
}

}  // namespace

HashedBlock::HashedBlock(const OwnedBlock& owned, std::vector<KeyColumn> columns,
                         kernels::ThreadPool& pool, HashedOptions options)
    : owned_(owned),
      first_shard_(owned.first_row()),
      pool_(pool),
      warn_(std::move(options.warn)),
      admission_(*owned.variable, options.seed),
      eviction_(*owned.variable->hashing),
      memory_guard_(*owned.variable, options.max_resident_bytes),
      changed_keys_(eviction_, owned.rows()),
      columns_(std::move(columns)) {
  Clear();
}

void HashedBlock::Clear() {
  indexes_.clear();
  for (int64_t i = 0; i < owned_.rows(); ++i) indexes_.emplace_back(first_shard_ + i);
  dropped_at_.assign(indexes_.size(), std::nullopt);
  allocator_.Clear();
  temporary_rows_.clear();
  full_shards_.clear();
  changed_keys_.Restart(false);
  counters_.keys = 0;
}

KeyInitializer HashedBlock::UnseenKeys() const {
  return admission_.admits_all() ? columns_.front().initializer() : KeyInitializer();
}

void HashedBlock::NoteChange(const Entry& entry) {
  const int64_t shard = ShardOfCode(entry.code);
  changed_keys_.Note(shard - first_shard_, IndexOf(shard), entry);
}

void HashedBlock::NoteRemoval(const Entry& entry, Changes& changes) {
  NoteChange(entry);
  ++changes.removed_keys;
  if (entry.has_row()) changes.freed_rows.push_back(entry.row());
}

absl::Status HashedBlock::ReserveRows(int64_t new_rows) {
  const int64_t rows = allocator_.CapacityFor(new_rows);
  if (rows > RowAllocator::kMaxRows) {
    return absl::ResourceExhaustedError(absl::StrCat("a block of ", Quote(owned_.variable->name),
                                                     " may have ", RowAllocator::kMaxRows,
                                                     " rows; resume on more pservers"));
  }
  for (KeyColumn& column : columns_) RETURN_IF_ERROR(column.Reserve(rows));
  return absl::OkStatus();
}

void HashedBlock::NoteIfFull(int64_t shard, std::vector<int64_t>& full_shards) const {
  if (eviction_.IsOverCap(IndexOf(shard)) && (full_shards.empty() || full_shards.back() != shard)) {
    full_shards.push_back(shard);
  }
}

int64_t HashedBlock::LookupCost(int64_t keys, int64_t miss_cost) const {
  return keys * (kFindCost + static_cast<int64_t>(miss_rate_ * static_cast<double>(miss_cost)));
}

template <typename Body>
void HashedBlock::ChangeInParallel(int64_t count, int64_t cost, const Body& body) {
  const int threads = pool_.ThreadsFor(cost);
  if (std::ssize(changes_) < threads) changes_.resize(threads);
  pool_.ParallelForRanges(count, cost, [&](int64_t begin, int64_t end, int thread) {
    body(begin, end, changes_[thread]);
  });
  const auto move_to_end = [](auto& from, auto& to) {
    to.insert(to.end(), from.begin(), from.end());
    from.clear();
  };
  for (Changes& changes : std::span(changes_).first(threads)) {
    counters_.keys += changes.added_keys - changes.removed_keys;
    counters_.admissions += std::exchange(changes.admissions, 0);
    counters_.evictions +=
        std::exchange(changes.removed_keys, 0) + std::exchange(changes.restarted_keys, 0);
    memory_guard_.AddKeys(std::exchange(changes.added_keys, 0));
    initialized_rows_ += std::exchange(changes.initialized_rows, 0);
    move_to_end(changes.temporary_rows, temporary_rows_);
    move_to_end(changes.full_shards, full_shards_);
    allocator_.Free(changes.freed_rows);
    changes.freed_rows.clear();
  }
}

// Finding a key takes two loads in turn, of its shard's index and of its entry. So each batch asks
// for the entries of the next, in a loop without the branches of a probe, which would be
// mispredicted and hold the other loads up.
void HashedBlock::PrefetchEntries(std::span<const int64_t> codes, size_t first,
                                  size_t batch) const {
  const size_t end = std::min(codes.size(), first + 2 * batch);
  for (size_t i = first == 0 ? 0 : first + batch; i < end; ++i) {
    IndexOf(ShardOfCode(codes[i])).Prefetch(codes[i]);
  }
}

void HashedBlock::Gather(std::span<const int64_t> codes, std::byte* out) const {
  const KeyColumn& table = columns_.front();
  const int64_t count = std::ssize(codes);
  const int64_t cost = count * table.row_bytes() / 8 +
                       LookupCost(count, admission_.admits_all() ? table.initialization_cost() : 0);
  pool_.ParallelForRanges(count, cost, [&](int64_t begin, int64_t end, int /*thread*/) {
    GatherRange(codes.subspan(begin, end - begin), out + begin * table.row_bytes());
  });
}

void HashedBlock::GatherRange(std::span<const int64_t> codes, std::byte* out) const {
  const KeyColumn& table = columns_.front();
  const bool admits_all = admission_.admits_all();
  // A batch of rows is found and prefetched before any of them is copied.
  std::array<int32_t, 64> rows{};
  int64_t hits = 0;
  for (size_t first = 0; first < codes.size(); first += rows.size()) {
    const size_t end = std::min(codes.size(), first + rows.size());
    PrefetchEntries(codes, first, rows.size());
    for (size_t i = first; i < end; ++i) {
      const Entry entry = IndexOf(ShardOfCode(codes[i])).Find(codes[i]);
      const int32_t row = entry.has_row() && !eviction_.IsExpired(entry) ? entry.row() : -1;
      rows[i - first] = row;
      hits += row >= 0 ? 1 : 0;
      if (row >= 0) __builtin_prefetch(table.Row(row));
    }
    kernels::WithRowBytes(table.row_bytes(), [&](auto bytes) {
      for (size_t i = first; i < end; ++i) {
        if (rows[i - first] >= 0) {
          std::memcpy(out + i * bytes, table.Row(rows[i - first]), bytes);
        } else if (admits_all) {
          table.WriteInitialValues(KeyOfCode(codes[i]), out + i * bytes);
        } else {
          std::memset(out + i * bytes, 0, bytes);
        }
      }
    });
  }
  counters_.lookups += std::ssize(codes);
  counters_.hits += hits;
}

absl::Status HashedBlock::Touch(std::span<const int64_t> codes, std::vector<int64_t>& rows) {
  // The columns cannot grow while threads write to them, so they first get room for every key.
  const int64_t count = std::ssize(codes);
  RETURN_IF_ERROR(ReserveRows(count));
  if (rows.capacity() < codes.size()) rows.reserve(codes.size() * 5 / 4);
  rows.resize(codes.size());
  if (codes.empty()) return absl::OkStatus();

  int64_t miss_cost = kInsertCost;
  for (const KeyColumn& column : columns_) miss_cost += column.initialization_cost();
  initialized_rows_ = 0;
  const auto touch_whole_shards = [&](int64_t begin, int64_t end, Changes& changes) {
    const int64_t first = NextShardBoundary(codes, begin);
    const int64_t size = NextShardBoundary(codes, end) - first;
    TouchRange(codes.subspan(first, size), std::span(rows).subspan(first, size), changes);
  };
  ChangeInParallel(count, LookupCost(count, miss_cost), touch_whole_shards);
  miss_rate_ = static_cast<double>(initialized_rows_) / static_cast<double>(count);
  return absl::OkStatus();
}

// Each batch is looked up first, so that all its new rows can be allocated together. Threads would
// contend for the allocator if they went to it for every key.
void HashedBlock::TouchRange(std::span<const int64_t> codes, std::span<int64_t> rows,
                             Changes& changes) {
  constexpr size_t kBatchKeys = 128;
  std::array<size_t, kBatchKeys> misses;
  std::array<int32_t, kBatchKeys> new_rows;
  const uint32_t this_step = eviction_.step() + 1;
  for (size_t first = 0; first < codes.size(); first += kBatchKeys) {
    const size_t end = std::min(codes.size(), first + kBatchKeys);
    PrefetchEntries(codes, first, kBatchKeys);
    size_t miss_count = 0;
    size_t new_row_count = 0;
    for (size_t i = first; i < end; ++i) {
      Entry* const entry = IndexOf(ShardOfCode(codes[i])).FindMutable(codes[i]);
      const bool has_row = entry != nullptr && entry->has_row();
      if (has_row && !eviction_.IsExpired(*entry)) {
        NoteChange(*entry);
        entry->last_step = this_step;
        rows[i] = entry->row();
      } else {
        misses[miss_count++] = i;
        new_row_count += has_row ? 0 : 1;  // An expired key starts again in the row that it has.
      }
    }
    if (new_row_count > 0) allocator_.Allocate(std::span(new_rows).first(new_row_count));
    size_t next_new_row = 0;
    for (const size_t i : std::span(misses).first(miss_count)) {
      const int64_t shard = ShardOfCode(codes[i]);
      Entry& entry = IndexOf(shard).FindOrAdd(codes[i]);
      const int32_t row = entry.has_row() ? entry.row() : new_rows[next_new_row++];
      NoteChange(entry);
      InitializeRow(entry, row, changes);
      rows[i] = row;
      NoteIfFull(shard, changes.full_shards);
    }
  }
}

// The entry is new, expired or waiting for admission. It keeps the row only if it is admitted now.
void HashedBlock::InitializeRow(Entry& entry, int32_t row, Changes& changes) const {
  for (const KeyColumn& column : columns_) {
    column.WriteInitialValues(KeyOfCode(entry.code), column.Row(row));
  }
  ++changes.initialized_rows;
  changes.added_keys += entry.is_empty() ? 1 : 0;
  changes.restarted_keys += !entry.is_empty() && eviction_.IsExpired(entry) ? 1 : 0;
  const int64_t earlier_sightings = eviction_.IsExpired(entry) ? 0 : entry.sightings();
  const int64_t sightings = std::min(earlier_sightings + 1, kMaxSightings);
  entry.last_step = eviction_.step() + 1;
  if (admission_.Admits(entry.code, sightings)) {
    ++changes.admissions;
    entry.set_row(row);
  } else {
    entry.set_sightings(static_cast<int32_t>(sightings));
    changes.temporary_rows.push_back(row);
  }
}

void HashedBlock::EndStep() {
  eviction_.EndStep();
  allocator_.Free(temporary_rows_);
  temporary_rows_.clear();
  SweepExpired();
  shortage_.Update(EnforceCap());
  if (!shares_memory_) shortage_.Update(memory_guard_.CheckIfDue());
  if (const std::string warning = memory_guard_.TakeWarning(); !warning.empty() && warn_) {
    warn_(warning);
  }
}

// Each step sweeps a different part of the shards, so that no step is much slower than the others.
void HashedBlock::SweepExpired() {
  const int64_t period = eviction_.sweep_period();
  if (period == 0) return;
  const int64_t first = eviction_.step() % period;
  int64_t shards = 0;
  int64_t keys = 0;
  for (int64_t i = first; i < std::ssize(indexes_); i += period) {
    ++shards;
    keys += indexes_[i].size();
  }
  ChangeInParallel(shards, keys * kSweepCost, [&](int64_t begin, int64_t end, Changes& changes) {
    for (int64_t i = begin; i < end; ++i) {
      eviction_.RemoveExpired(indexes_[first + i * period],
                              [&](const Entry& entry) { NoteRemoval(entry, changes); });
    }
  });
}

absl::Status HashedBlock::EnforceCap() {
  if (full_shards_.empty()) return absl::OkStatus();
  // No shard may go to two threads, and an error must name the same shard for any thread count.
  std::ranges::sort(full_shards_);
  full_shards_.erase(std::unique(full_shards_.begin(), full_shards_.end()), full_shards_.end());
  const auto for_each_full_shard = [&](auto remove) {
    const int64_t count = std::ssize(full_shards_);
    const int64_t cost = count * eviction_.max_shard_keys() * kSweepCost;
    ChangeInParallel(count, cost, [&](int64_t begin, int64_t end, Changes& changes) {
      for (int64_t i = begin; i < end; ++i) {
        (eviction_.*remove)(IndexOf(full_shards_[i]),
                            [&](const Entry& entry) { NoteRemoval(entry, changes); });
      }
    });
  };
  if (eviction_.sweep_period() != 0) for_each_full_shard(&EvictionPolicy::RemoveExpired);
  std::erase_if(full_shards_, [&](int64_t shard) { return !eviction_.IsOverCap(IndexOf(shard)); });
  if (full_shards_.empty()) return absl::OkStatus();

  const Variable& table = *owned_.variable;
  if (!table.hashing->evicts_when_full) {
    const int64_t shard = full_shards_.front();
    return absl::ResourceExhaustedError(
        absl::StrCat("the hashed table ", Quote(table.name), " is full: its max_memory of ",
                     BytesText(table.hashing->max_bytes), " gives each of ", Hashing::kShards,
                     " shards room for ", Counted(eviction_.max_shard_keys(), "key"),
                     ", and shard ", shard, " has ", IndexOf(shard).size(),
                     R"(; raise max_memory, or set "when_full": "evict" or evict_after)"));
  }
  for_each_full_shard(&EvictionPolicy::EvictLeastRecent);
  for (const int64_t shard : full_shards_) dropped_at_[shard - first_shard_] = clock();
  full_shards_.clear();
  if (!std::exchange(has_evicted_at_cap_, true) && warn_) {
    warn_(absl::StrCat("the hashed table ", Quote(table.name), " has reached its max_memory of ",
                       BytesText(table.hashing->max_bytes),
                       ", and drops the keys that have been idle longest"));
  }
  return absl::OkStatus();
}

absl::Status HashedBlock::Assign(int64_t code, std::span<const std::byte* const> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] == nullptr) continue;
    RETURN_IF_ERROR(CheckHasNoNan(columns_[i].name(), owned_.variable->dtype,
                                  {values[i], values[i] + columns_[i].row_bytes()}));
  }
  RETURN_IF_ERROR(ReserveRows(1));
  Entry& entry = IndexOf(ShardOfCode(code)).FindOrAdd(code);
  NoteChange(entry);
  counters_.keys += entry.is_empty() ? 1 : 0;
  const bool is_new = !entry.has_row() || eviction_.IsExpired(entry);
  if (!entry.has_row()) entry.set_row(allocator_.Allocate());
  memory_guard_.AddKeys(is_new ? 1 : 0);
  entry.last_step = eviction_.step();
  for (size_t i = 0; i < columns_.size(); ++i) {
    const KeyColumn& column = columns_[i];
    if (i < values.size() && values[i] != nullptr) {
      std::memcpy(column.Row(entry.row()), values[i], column.row_bytes());
    } else if (is_new) {
      column.WriteInitialValues(KeyOfCode(code), column.Row(entry.row()));
    }
  }
  NoteIfFull(ShardOfCode(code), full_shards_);
  return memory_guard_.CheckIfDue();
}

void HashedBlock::Retain(int64_t shard, std::span<const int64_t> codes) {
  Changes changes;
  IndexOf(shard).RemoveIf(
      [&](const Entry& entry) { return !std::ranges::binary_search(codes, entry.code); },
      [&](const Entry& entry) { NoteRemoval(entry, changes); });
  counters_.keys -= changes.removed_keys;
  allocator_.Free(changes.freed_rows);
  dropped_at_[shard - first_shard_] = clock();
}

CopiedKeys HashedBlock::Copy(int64_t shard, std::optional<uint32_t> since) const {
  const std::optional<uint32_t> dropped_at = dropped_at_[shard - first_shard_];
  if (since && dropped_at && static_cast<int32_t>(*dropped_at - *since) >= 0) since.reset();
  return CopyKeys(IndexOf(shard), eviction_, columns_, since);
}

absl::Status HashedBlock::Merge(int64_t shard, const checkpoint::KeyShard& keys, bool is_whole,
                                uint32_t clock) {
  if (static_cast<int32_t>(clock - eviction_.step()) > 0 || counters_.keys == 0) {
    eviction_.set_step(clock);
  }
  if (is_whole) Retain(shard, {});
  RETURN_IF_ERROR(ReserveRows(keys.counts().rows));
  const int64_t before = IndexOf(shard).size();
  MergeKeys(keys, clock, columns_, allocator_, IndexOf(shard));
  counters_.keys += IndexOf(shard).size() - before;
  memory_guard_.AddKeys(IndexOf(shard).size() - before);
  NoteIfFull(shard, full_shards_);
  return memory_guard_.CheckIfDue();
}

std::span<const std::byte> HashedBlock::ValuesOf(int64_t code, size_t column) const {
  const std::byte* const row = columns_[column].Row(IndexOf(ShardOfCode(code)).Find(code).row());
  return {row, row + columns_[column].row_bytes()};
}

void HashedBlock::ListCodes(int64_t shard, std::vector<int64_t>& codes) const {
  const int64_t before = std::ssize(codes);
  for (const Entry& entry : IndexOf(shard).entries()) {
    if (entry.has_row() && eviction_.IsLive(entry)) codes.push_back(entry.code);
  }
  std::sort(codes.begin() + before, codes.end());
}

checkpoint::KeyCounts HashedBlock::Count(int64_t shard) const {
  return CountKeys(IndexOf(shard), eviction_);
}

void HashedBlock::Save(int64_t shard, const checkpoint::KeyShard& out) const {
  SaveKeys(IndexOf(shard), eviction_, columns_, out);
}

std::vector<SavedChange> HashedBlock::SaveChanges() {
  std::vector<SavedChange> saved(indexes_.size());
  const int64_t searched = eviction_.sweep_period() == 0 ? 0 : counters_.keys.load();
  const int64_t cost = changed_keys_.Count() * kInsertCost + searched;
  pool_.ParallelForRanges(std::ssize(saved), cost, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t i = begin; i < end; ++i) {
      saved[i] =
          SaveChangedKeys(changed_keys_.Take(i, indexes_[i]), indexes_[i], eviction_, columns_);
    }
  });
  return saved;
}

absl::Status HashedBlock::Load(int64_t shard, const checkpoint::KeyShard& saved,
                               size_t saved_columns) {
  RETURN_IF_ERROR(ReserveRows(saved.counts().rows));
  LoadKeys(saved, saved_columns, eviction_, columns_, allocator_, IndexOf(shard));
  changed_keys_.NoteLoaded(shard - first_shard_, IndexOf(shard));
  counters_.keys += IndexOf(shard).size();
  memory_guard_.AddKeys(saved.counts().keys());
  NoteIfFull(shard, full_shards_);
  return memory_guard_.CheckIfDue();
}

}  // namespace blockmap::update
