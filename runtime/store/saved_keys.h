// Converts one virtual shard of a hashed table to and from its form in a checkpoint.
#pragma once

#include <span>
#include <vector>

#include "runtime/checkpoint/key_shard.h"
#include "runtime/store/changed_keys.h"
#include "runtime/store/key_column.h"
#include "runtime/store/key_index.h"
#include "runtime/store/row_allocator.h"

namespace blockmap::update {

// Expired keys are neither counted nor saved.
checkpoint::KeyCounts CountKeys(const KeyIndex& index, const EvictionPolicy& eviction);

// `out` must have the counts that CountKeys gives.
void SaveKeys(const KeyIndex& index, const EvictionPolicy& eviction,
              std::span<const KeyColumn> columns, const checkpoint::KeyShard& out);

// The bytes of a KeyShard that is a change.
struct SavedChange {
  checkpoint::KeyCounts counts;
  std::vector<int64_t> memory;
};
SavedChange SaveChangedKeys(std::span<const ChangedKeys::Key> keys, const KeyIndex& index,
                            const EvictionPolicy& eviction, std::span<const KeyColumn> columns);

// The bytes of a KeyShard with the live keys, or with those that were touched at or after `since`.
struct CopiedKeys {
  checkpoint::KeyCounts counts;
  bool is_whole = true;
  std::vector<int64_t> memory;
};
CopiedKeys CopyKeys(const KeyIndex& index, const EvictionPolicy& eviction,
                    std::span<const KeyColumn> columns, std::optional<uint32_t> since);
// Adds or replaces them. Their idle steps count back from `step`, and `columns` must have room.
void MergeKeys(const checkpoint::KeyShard& keys, uint32_t step, std::span<const KeyColumn> columns,
               RowAllocator& allocator, KeyIndex& index);

// `index` must be empty, and `columns` must have room for the saved rows. Those after the first
// `saved_columns` get their initial values.
void LoadKeys(const checkpoint::KeyShard& saved, size_t saved_columns,
              const EvictionPolicy& eviction, std::span<const KeyColumn> columns,
              RowAllocator& allocator, KeyIndex& index);

}  // namespace blockmap::update
