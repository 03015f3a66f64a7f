#include "runtime/server/table_store.h"

#include <algorithm>

#include "base/round_up.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::server {
namespace {

checkpoint::TablePart EmptyPartOf(const update::HashedBlock& block, uint64_t seed) {
  checkpoint::SavedTable table = {.dtype = *DataTypeNamed(block.owned().variable->dtype),
                                  .seed = seed,
                                  .unseen_keys = block.UnseenKeys()};
  for (const update::KeyColumn& column : block.columns()) {
    table.columns.push_back({column.name(), column.width()});
  }
  return {table, block.owned().first_row()};
}

// How many of the block's first columns the checkpoint has: all, or the table alone. Else 0.
size_t CountSavedColumns(const checkpoint::SavedTable& saved, const update::HashedBlock& block,
                         const checkpoint::Continuation& continuation) {
  size_t count = 0;
  for (const update::KeyColumn& column : block.columns()) {
    const auto origin = continuation.origins.find(column.name());
    if (origin == continuation.origins.end())
      return count == 1 && !continuation.is_same_model ? 1 : 0;
    const checkpoint::SavedColumn wanted = {origin->second.name, column.width()};
    if (count == saved.columns.size() || saved.columns[count++] != wanted) return 0;
  }
  return count;
}

// The fullest shard decides what is needed, and may be another pserver's.
absl::Status RefuseCap(const Variable& table, checkpoint::TableReader& reader) {
  constexpr int64_t kMebibyte = 1 << 20;
  int64_t max_keys = 0;
  for (int64_t shard = 0; shard < Hashing::kShards; ++shard) {
    ASSIGN_OR_RETURN(const checkpoint::KeyCounts counts, reader.Count(shard));
    max_keys = std::max(max_keys, counts.keys());
  }
  const int64_t needed = max_keys * table.hashing->key_bytes * Hashing::kShards;
  return BadInput("its keys of ", Quote(table.name), " need a max_memory of ",
                  RoundUp(needed, kMebibyte) / kMebibyte, "MiB, not ",
                  BytesText(table.hashing->max_bytes),
                  R"(; raise that, with room to grow, or set "when_full": "evict")");
}

}  // namespace

checkpoint::TablePart WholePartOf(const update::HashedBlock& block, uint64_t seed) {
  checkpoint::TablePart part = EmptyPartOf(block, seed);
  for (int64_t i = 0; i < block.owned().rows(); ++i) {
    part.counts.push_back(block.Count(part.first_shard + i));
  }
  part.fill = [&block, first = part.first_shard, counts = part.counts](size_t i, std::byte* out) {
    block.Save(first + static_cast<int64_t>(i), {out, counts[i]});
    return absl::OkStatus();
  };
  return part;
}

checkpoint::TablePart ChangedPartOf(update::HashedBlock& block, uint64_t seed) {
  checkpoint::TablePart part = EmptyPartOf(block, seed);
  part.is_change = true;
  const auto changes = std::make_shared<std::vector<update::SavedChange>>(block.SaveChanges());
  for (const update::SavedChange& change : *changes) part.counts.push_back(change.counts);
  part.fill = [changes](size_t i, std::byte* out) {
    std::ranges::copy(std::as_bytes(std::span((*changes)[i].memory)), out);
    return absl::OkStatus();
  };
  return part;
}

void SnapshotTables(std::span<checkpoint::TablePart> parts, std::byte* memory) {
  for (checkpoint::TablePart& part : parts) {
    std::vector<std::byte*> starts = {memory};
    for (size_t i = 0; i < part.counts.size(); ++i) {
      part.fill(i, memory).IgnoreError();  // Reading memory does not fail.
      starts.push_back(memory += part.BytesOfShard(i));
    }
    part.fill = [starts](size_t i, std::byte* out) {
      std::copy(starts[i], starts[i + 1], out);
      return absl::OkStatus();
    };
  }
}

absl::Status CheckSameSeed(const checkpoint::Manifest& manifest, uint64_t seed) {
  for (const auto& [name, table] : manifest.tables) {
    if (table.seed.value_or(seed) == seed) continue;
    return BadInput("it was saved with --seed ", *table.seed, ", not ", seed,
                    ", and that decides the values and admission of new keys of ", Quote(name),
                    "; launch it with that --seed, or as a new job with --continue-from");
  }
  return absl::OkStatus();
}

absl::Status LoadTable(const checkpoint::Source& source,
                       const checkpoint::Continuation& continuation, bool notes_changes,
                       update::HashedBlock& block,
                       absl::FunctionRef<absl::Status()> check_cancelled) {
  const OwnedBlock& owned = block.owned();
  block.Clear();  // A damaged checkpoint may have been tried before.
  const auto origin = continuation.origins.find(owned.variable->name);
  const bool has_origin = origin != continuation.origins.end();
  if (!has_origin && !continuation.is_same_model) return absl::OkStatus();
  const auto& tables = source.manifest.tables;
  const auto saved = has_origin ? tables.find(origin->second.name) : tables.end();
  const size_t columns =
      saved == tables.end() ? 0 : CountSavedColumns(saved->second, block, continuation);
  if (columns == 0 || DataTypeName(saved->second.dtype) != owned.variable->dtype ||
      (notes_changes && columns != saved->second.columns.size())) {
    return BadInput("it lacks ", Quote(owned.variable->name), " as this plan has it");
  }
  block.changed_keys().Restart(notes_changes);
  checkpoint::TableReader reader(source.path, source.manifest, saved->second);
  for (int64_t i = owned.first_row(); owned.HasRow(i); ++i) {
    ASSIGN_OR_RETURN(const checkpoint::KeyShard keys, reader.Read(i));
    RETURN_IF_ERROR(block.Load(i, keys, columns));
    if (!block.EnforceCap().ok()) return RefuseCap(*owned.variable, reader);
    RETURN_IF_ERROR(check_cancelled());
  }
  return absl::OkStatus();
}

}  // namespace blockmap::server
