#include "runtime/server/shard_snapshot.h"

#include <algorithm>

#include "base/round_up.h"
#include "runtime/server/holding_shares.h"
#include "runtime/server/table_store.h"

namespace blockmap::server {

ShardSnapshot::ShardSnapshot(const update::Shard& shard, int pserver, const Roster& roster,
                             const std::vector<bool>& is_left_out)
    : shard_(shard) {
  for (const update::Holding& each : shard.Holdings()) {
    if (each.block < 0 ? roster.PrimaryOf(*each.persistable) != pserver : is_left_out[each.block])
      continue;
    holdings_.push_back(each);
    starts_.push_back(starts_.back() + std::ssize(each.values));
  }
  for (int block = 0; block < std::ssize(is_left_out); ++block) {
    if (is_left_out[block] || shard.hashed(block) == nullptr) continue;
    tables_.push_back(WholePartOf(*shard.hashed(block), shard.seed()));
    blocks_of_tables_.push_back(block);
  }
}

int64_t ShardSnapshot::tables_start() const { return RoundUp(starts_.back(), kCacheLineBytes); }

int64_t ShardSnapshot::bytes() const {
  int64_t bytes = tables_start();
  for (const checkpoint::TablePart& table : tables_) bytes += table.Bytes();
  return bytes;
}

bool ShardSnapshot::Copy(int threads) {
  absl::StatusOr<Mapping> memory = Mapping::Private(bytes());
  if (!memory.ok()) return false;
  copy_ = *std::move(memory);
  InShares(holdings_, threads, [&](std::span<const HoldingPart> parts) {
    for (const HoldingPart& part : parts) {
      shard_.Read(holdings_[part.holding].values.subspan(part.start, part.bytes),
                  copy_->data() + starts_[part.holding] + part.start);
    }
    return absl::OkStatus();
  }).IgnoreError();
  SnapshotTables(tables_, copy_->data() + tables_start());
  return true;
}

absl::StatusOr<checkpoint::Manifest> ShardSnapshot::Write(
    FileSystem& disk, const std::filesystem::path& path, absl::FunctionRef<bool(int)> is_wanted,
    absl::FunctionRef<absl::Status()> check_cancelled) const {
  std::vector<checkpoint::Range> ranges;
  std::vector<size_t> indexes;
  for (size_t index = 0; index < holdings_.size(); ++index) {
    const update::Holding& each = holdings_[index];
    if (!is_wanted(each.block)) continue;
    ranges.push_back(
        {each.persistable, each.offset_elements, std::ssize(each.values) / each.element_bytes});
    indexes.push_back(index);
  }
  std::vector<checkpoint::TablePart> tables;
  for (size_t index = 0; index < tables_.size(); ++index) {
    if (is_wanted(blocks_of_tables_[index])) tables.push_back(tables_[index]);
  }
  const auto source = [&](size_t range, int64_t offset_elements, std::span<std::byte> out) {
    const size_t index = indexes[range];
    const int64_t start = offset_elements * holdings_[index].element_bytes;
    if (copy_) {
      std::copy_n(copy_->data() + starts_[index] + start, out.size(), out.data());
    } else {
      shard_.Read(holdings_[index].values.subspan(start, out.size()), out.data());
    }
    return check_cancelled();
  };
  return checkpoint::WritePieces(disk, path, ranges, source, tables);
}

}  // namespace blockmap::server
