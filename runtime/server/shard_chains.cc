#include "runtime/server/shard_chains.h"

#include <algorithm>
#include <map>

#include "base/exists.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/markers.h"
#include "runtime/server/table_store.h"

namespace blockmap::server {

ShardChains::ShardChains(update::Shard& shard, int64_t min_bytes)
    : shard_(shard), min_bytes_(min_bytes), holdings_(shard.arena().blocks.size()) {
  for (const update::Holding& holding : shard.Holdings()) {
    if (holding.block >= 0) holdings_[holding.block].push_back(holding);
  }
}

int64_t ShardChains::BytesOfRow(int block) const {
  const OwnedBlock& owned = shard_.arena().blocks[block];
  if (owned.variable->hashing) return owned.variable->hashing->key_bytes;
  int64_t bytes = 0;
  for (const update::Holding& each : holdings_[block])
    bytes += owned.row_elements * each.element_bytes;
  return bytes;
}

int64_t ShardChains::CountRows(int block) const {
  const update::HashedBlock* const table = shard_.hashed(block);
  return table != nullptr ? table->counters().keys.load() : shard_.arena().blocks[block].rows();
}

std::vector<bool> ShardChains::FindLargeBlocks() const {
  // A bounded table has several bands on a pserver, which count together.
  std::map<const Variable*, int64_t> bytes;
  for (int block = 0; block < std::ssize(holdings_); ++block)
    bytes[shard_.arena().blocks[block].variable] += CountRows(block) * BytesOfRow(block);
  std::vector<bool> is_large;
  for (int block = 0; block < std::ssize(holdings_); ++block) {
    const OwnedBlock& owned = shard_.arena().blocks[block];
    const auto has_same_rows = [&](const update::Holding& each) {
      return each.persistable->shape == owned.variable->shape;
    };
    is_large.push_back((owned.variable->push_rows || owned.variable->pull_rows) &&
                       std::ranges::all_of(holdings_[block], has_same_rows) &&
                       bytes[owned.variable] >= min_bytes_);
  }
  return is_large;
}

checkpoint::ChangedRows ShardChains::TakeRows(int block) const {
  const OwnedBlock& owned = shard_.arena().blocks[block];
  checkpoint::ChangedRows rows = {.ids = shard_.changed_rows(block).List()};
  for (const update::Holding& each : holdings_[block]) {
    rows.ranges.push_back({each.persistable, each.offset_elements, owned.block->size_elements});
    rows.values.emplace_back(std::ssize(rows.ids) * owned.row_elements * each.element_bytes);
    shard_.GatherRows(each, rows.ids, rows.values.back().data());
  }
  for (int64_t& id : rows.ids) id += owned.first_row();
  return rows;
}

std::vector<checkpoint::ChangedBlock> ShardChains::TakeChanges(const std::vector<bool>& is_large,
                                                               int64_t& room_bytes) {
  std::vector<checkpoint::ChangedBlock> taken;
  // The last save may have failed on another pserver, or a user may have moved it away.
  if (!parent_ || checkpoint::StateOf(parent_->path) != checkpoint::State::kCommitted ||
      !Exists(parent_->path / checkpoint::kManifestFile)) {
    return taken;
  }
  taken_parent_ = *parent_;
  for (int block = 0; block < std::ssize(holdings_); ++block) {
    update::HashedBlock* const table = shard_.hashed(block);
    const update::ChangedRows& rows = shard_.changed_rows(block);
    if (!is_large[block] || !(table ? table->changed_keys().is_complete() : rows.is_complete()))
      continue;
    const int64_t count = table ? table->changed_keys().Count() : rows.Count();
    const int64_t bytes = count * (BytesOfRow(block) + int64_t{sizeof(int64_t)});
    if (2 * count > CountRows(block) || bytes > room_bytes) continue;
    room_bytes -= bytes;
    const int64_t id = shard_.arena().ids[block];
    if (table != nullptr) {
      taken.push_back({id, ChangedPartOf(*table, shard_.seed()), table->changed_keys().steps()});
    } else {
      taken.push_back({id, TakeRows(block)});
    }
  }
  return taken;
}

void ShardChains::Restart(const std::vector<bool>& is_large) {
  parent_.reset();
  for (int block = 0; block < std::ssize(holdings_); ++block) {
    if (update::HashedBlock* const table = shard_.hashed(block)) {
      table->changed_keys().Restart(is_large[block]);
    } else {
      shard_.changed_rows(block).Restart(is_large[block] ? CountRows(block) : 0);
    }
  }
}

void ShardChains::SetLoadedParent(const checkpoint::Source& loaded) {
  parent_ = {loaded.path, loaded.manifest.stated_checksum};
}

void ShardChains::SetSavedParent(const std::filesystem::path& path,
                                 const checkpoint::Manifest& index) {
  parent_ = {path};
  for (const checkpoint::SavedFile& file : index.files) parent_->files.insert(file.name);
}

absl::StatusOr<checkpoint::Source> ShardChains::OpenParent() const {
  ASSIGN_OR_RETURN(checkpoint::Source source, checkpoint::Source::Open(taken_parent_.path));
  std::set<std::string> missing = taken_parent_.files;
  for (const checkpoint::SavedFile& file : source.manifest.files) missing.erase(file.name);
  const std::string& checksum = taken_parent_.checksum;
  if (missing.empty() && (checksum.empty() || checksum == source.manifest.stated_checksum)) {
    return source;
  }
  return absl::FailedPreconditionError(
      absl::StrCat(Quote(source.path.string()), " is no longer the checkpoint that this job had ",
                   "there, so nothing can be added to its chains"));
}

}  // namespace blockmap::server
