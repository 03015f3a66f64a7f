#include "runtime/store/saved_keys.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "plan/keys.h"
#include "runtime/kernels/rows.h"

namespace blockmap::update {
namespace {

class KeyWriter {
 public:
  KeyWriter(const EvictionPolicy& eviction, const checkpoint::KeyShard& out)
      : eviction_(eviction), out_(out), next_waiting_(out.counts().rows) {
    rows_.reserve(out.counts().rows);
  }

  // Returns the key's place.
  int64_t Add(const KeyIndex::Entry& entry) {
    const int64_t i = entry.has_row() ? std::ssize(rows_) : next_waiting_++;
    out_.keys()[i] = KeyOfCode(entry.code);
    out_.idle_steps()[i] = eviction_.IdleSteps(entry);
    out_.sightings()[i] = entry.sightings();
    if (entry.has_row()) rows_.push_back(entry.row());
    return i;
  }

  void AddRows(std::span<const KeyColumn> columns) const {
    int64_t earlier_bytes = 0;
    for (const KeyColumn& column : columns) {
      kernels::GatherRows<int32_t>(column.Row(0), rows_, column.row_bytes(),
                                   out_.Column(earlier_bytes));
      earlier_bytes += column.row_bytes();
    }
  }

 private:
  const EvictionPolicy& eviction_;
  const checkpoint::KeyShard out_;
  int64_t next_waiting_;
  std::vector<int32_t> rows_;
};

}  // namespace

checkpoint::KeyCounts CountKeys(const KeyIndex& index, const EvictionPolicy& eviction) {
  checkpoint::KeyCounts counts;
  for (const KeyIndex::Entry& entry : index.entries()) {
    if (eviction.IsLive(entry)) ++(entry.has_row() ? counts.rows : counts.waiting);
  }
  return counts;
}

void SaveKeys(const KeyIndex& index, const EvictionPolicy& eviction,
              std::span<const KeyColumn> columns, const checkpoint::KeyShard& out) {
  KeyWriter writer(eviction, out);
  for (const KeyIndex::Entry& entry : index.entries()) {
    if (eviction.IsLive(entry)) writer.Add(entry);
  }
  writer.AddRows(columns);
}

SavedChange SaveChangedKeys(std::span<const ChangedKeys::Key> keys, const KeyIndex& index,
                            const EvictionPolicy& eviction, std::span<const KeyColumn> columns) {
  for (const ChangedKeys::Key& key : keys) index.Prefetch(key.code);
  SavedChange change;
  std::vector<KeyIndex::Entry> entries;
  entries.reserve(keys.size());
  for (const ChangedKeys::Key& key : keys) {
    KeyIndex::Entry& entry = entries.emplace_back(index.Find(key.code));
    if (!eviction.IsLive(entry)) entry = {key.code, eviction.step()};
    ++(entry.has_row() ? change.counts.rows : change.counts.waiting);
    if (!entry.has_row()) continue;
    for (const KeyColumn& column : columns) __builtin_prefetch(column.Row(entry.row()));
  }
  int64_t row_bytes = 0;
  for (const KeyColumn& column : columns) row_bytes += column.row_bytes();
  change.memory.resize(checkpoint::KeyShard::Bytes(change.counts, row_bytes, true) /
                       sizeof(int64_t));
  const checkpoint::KeyShard out(reinterpret_cast<std::byte*>(change.memory.data()), change.counts);
  KeyWriter writer(eviction, out);
  for (size_t i = 0; i < keys.size(); ++i) {
    out.EarlierPresences(row_bytes)[writer.Add(entries[i])] = keys[i].earlier;
  }
  writer.AddRows(columns);
  return change;
}

CopiedKeys CopyKeys(const KeyIndex& index, const EvictionPolicy& eviction,
                    std::span<const KeyColumn> columns, std::optional<uint32_t> since) {
  CopiedKeys copy = {.is_whole = !since};
  std::vector<const KeyIndex::Entry*> entries;
  for (const KeyIndex::Entry& entry : index.entries()) {
    if ((since && static_cast<int32_t>(entry.last_step - *since) < 0) || !eviction.IsLive(entry))
      continue;
    entries.push_back(&entry);
    ++(entry.has_row() ? copy.counts.rows : copy.counts.waiting);
  }
  int64_t row_bytes = 0;
  for (const KeyColumn& column : columns) row_bytes += column.row_bytes();
  copy.memory.resize(checkpoint::KeyShard::Bytes(copy.counts, row_bytes) / sizeof(int64_t));
  KeyWriter writer(eviction, {reinterpret_cast<std::byte*>(copy.memory.data()), copy.counts});
  for (const KeyIndex::Entry* entry : entries) writer.Add(*entry);
  writer.AddRows(columns);
  return copy;
}

void MergeKeys(const checkpoint::KeyShard& keys, uint32_t step, std::span<const KeyColumn> columns,
               RowAllocator& allocator, KeyIndex& index) {
  const int64_t count = keys.counts().keys();
  if (index.size() == 0 && count > 0) index.Reserve(count);
  std::vector<int32_t> freed;
  for (int64_t i = 0; i < count; ++i) {
    KeyIndex::Entry& entry = index.FindOrAdd(CodeOfKey(keys.keys()[i]));
    entry.last_step = step - keys.idle_steps()[i];
    if (i >= keys.counts().rows) {
      if (entry.has_row()) freed.push_back(entry.row());
      entry.set_sightings(std::max(keys.sightings()[i], 1));
      continue;
    }
    if (!entry.has_row()) entry.set_row(allocator.Allocate());
    int64_t earlier_bytes = 0;
    for (const KeyColumn& column : columns) {
      const int64_t bytes = column.row_bytes();
      std::memcpy(column.Row(entry.row()), keys.Column(earlier_bytes) + i * bytes, bytes);
      earlier_bytes += bytes;
    }
  }
  allocator.Free(freed);
}

void LoadKeys(const checkpoint::KeyShard& saved, size_t saved_columns,
              const EvictionPolicy& eviction, std::span<const KeyColumn> columns,
              RowAllocator& allocator, KeyIndex& index) {
  if (saved.counts().keys() > 0) index.Reserve(saved.counts().keys());
  std::vector<int32_t> rows(saved.counts().rows);
  allocator.Allocate(rows);
  for (int64_t i = 0; i < saved.counts().keys(); ++i) {
    KeyIndex::Entry& entry = index.FindOrAdd(CodeOfKey(saved.keys()[i]));
    entry.last_step = eviction.step() - std::max(saved.idle_steps()[i], 0);
    if (i >= saved.counts().rows) {
      entry.set_sightings(std::max(saved.sightings()[i], 1));
      continue;
    }
    entry.set_row(rows[i]);
    int64_t earlier_bytes = 0;
    for (const KeyColumn& column : columns.subspan(saved_columns)) {
      column.WriteInitialValues(saved.keys()[i], column.Row(rows[i]));
    }
    for (const KeyColumn& column : columns.first(saved_columns)) {
      const int64_t bytes = column.row_bytes();
      std::memcpy(column.Row(rows[i]), saved.Column(earlier_bytes) + i * bytes, bytes);
      earlier_bytes += bytes;
    }
  }
}

}  // namespace blockmap::update
