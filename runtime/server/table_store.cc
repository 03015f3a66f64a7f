#include "runtime/server/table_store.h"

#include <algorithm>

#include "base/round_up.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/table_reader.h"

namespace blockmap::server {
namespace {

checkpoint::SavedTable Describe(const update::HashedBlock& block) {
  checkpoint::SavedTable table = {*DataTypeNamed(block.owned().variable->dtype)};
  for (const update::KeyColumn& column : block.columns()) {
    table.columns.push_back({column.name(), column.width()});
  }
  return table;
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

std::vector<checkpoint::TablePart> TablePartsOf(const update::Shard& shard) {
  std::vector<checkpoint::TablePart> parts;
  for (const update::HashedBlock* block : shard.hashed_blocks()) {
    checkpoint::TablePart& part = parts.emplace_back();
    part.table = Describe(*block);
    part.table.seed = shard.seed();
    part.first_shard = block->owned().first_row();
    for (int64_t i = 0; i < block->owned().rows(); ++i) {
      part.counts.push_back(block->Count(part.first_shard + i));
    }
    part.fill = [block, first = part.first_shard, counts = part.counts](size_t i, std::byte* out) {
      block->Save(first + static_cast<int64_t>(i), {out, counts[i]});
    };
  }
  return parts;
}

void SnapshotTables(std::span<checkpoint::TablePart> parts, std::byte* memory) {
  for (checkpoint::TablePart& part : parts) {
    std::vector<std::byte*> starts = {memory};
    for (size_t i = 0; i < part.counts.size(); ++i) {
      part.fill(i, memory);
      starts.push_back(memory += part.BytesOfShard(i));
    }
    part.fill = [starts](size_t i, std::byte* out) { std::copy(starts[i], starts[i + 1], out); };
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

absl::Status LoadTables(const std::filesystem::path& path, const checkpoint::Manifest& manifest,
                        const update::Shard& shard,
                        absl::FunctionRef<absl::Status()> check_cancelled) {
  for (update::HashedBlock* block : shard.hashed_blocks()) {
    const OwnedBlock& owned = block->owned();
    const auto saved = manifest.tables.find(owned.variable->name);
    if (saved == manifest.tables.end() || !saved->second.IsLike(Describe(*block))) {
      return BadInput("it lacks ", Quote(owned.variable->name), " as this plan has it");
    }
    block->Clear();  // A damaged checkpoint may have been tried before.
    checkpoint::TableReader reader(path, manifest, saved->second);
    for (int64_t i = owned.first_row(); owned.HasRow(i); ++i) {
      ASSIGN_OR_RETURN(const checkpoint::KeyShard keys, reader.Read(i));
      RETURN_IF_ERROR(block->Load(i, keys));
      if (!block->EnforceCap().ok()) return RefuseCap(*owned.variable, reader);
      RETURN_IF_ERROR(check_cancelled());
    }
  }
  return absl::OkStatus();
}

}  // namespace blockmap::server
