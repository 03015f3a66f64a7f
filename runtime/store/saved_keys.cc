#include "runtime/store/saved_keys.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "plan/keys.h"
#include "runtime/kernels/rows.h"

namespace blockmap::update {

checkpoint::KeyCounts CountKeys(const KeyIndex& index, const EvictionPolicy& eviction) {
  checkpoint::KeyCounts counts;
  for (const KeyIndex::Entry& entry : index.entries()) {
    if (eviction.IsLive(entry)) ++(entry.has_row() ? counts.rows : counts.waiting);
  }
  return counts;
}

void SaveKeys(const KeyIndex& index, const EvictionPolicy& eviction,
              std::span<const KeyColumn> columns, const checkpoint::KeyShard& out) {
  std::vector<int32_t> rows;
  int64_t next_waiting = out.counts().rows;
  for (const KeyIndex::Entry& entry : index.entries()) {
    if (!eviction.IsLive(entry)) continue;
    const int64_t i = entry.has_row() ? std::ssize(rows) : next_waiting++;
    out.keys()[i] = KeyOfCode(entry.code);
    out.idle_steps()[i] = eviction.IdleSteps(entry);
    out.sightings()[i] = entry.sightings();
    if (entry.has_row()) rows.push_back(entry.row());
  }
  int64_t earlier_bytes = 0;
  for (const KeyColumn& column : columns) {
    kernels::GatherRows<int32_t>(column.Row(0), rows, column.row_bytes(),
                                 out.Column(earlier_bytes));
    earlier_bytes += column.row_bytes();
  }
}

void LoadKeys(const checkpoint::KeyShard& saved, const EvictionPolicy& eviction,
              std::span<const KeyColumn> columns, RowAllocator& allocator, KeyIndex& index) {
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
    for (const KeyColumn& column : columns) {
      const int64_t bytes = column.row_bytes();
      std::memcpy(column.Row(rows[i]), saved.Column(earlier_bytes) + i * bytes, bytes);
      earlier_bytes += bytes;
    }
  }
}

}  // namespace blockmap::update
