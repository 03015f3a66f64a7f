#include "runtime/checkpoint/table_reader.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"

namespace blockmap::checkpoint {
namespace {

constexpr int64_t kMaxKeysOfAShard = int64_t{1} << 31;

absl::Status Misfit(const SavedTable& table) {
  return absl::DataLossError(
      absl::StrCat("its keys of ", Quote(table.columns.front().name), " do not add up"));
}

int64_t IndexIn(const Piece& piece, int64_t shard) {
  return piece.before + shard - piece.offset_elements;
}

}  // namespace

const Piece& TableReader::PieceOf(int64_t shard) const {
  return *(std::ranges::upper_bound(table_.pieces, shard, {}, &Piece::offset_elements) - 1);
}

std::vector<const Change*> TableReader::UnmergedChangesAt(int64_t shard) const {
  std::vector<const Change*> changes = ChangesAt(table_.changes, shard);
  std::erase_if(changes, [](const Change* each) { return each->is_merged; });
  return changes;
}

absl::StatusOr<const TableReader::Layout*> TableReader::LayoutOf(const Piece& piece,
                                                                 bool is_change) {
  if (const auto known = layouts_.find(&piece); known != layouts_.end()) return &known->second;
  // Shards are mostly read in ascending order.
  std::erase_if(layouts_,
                [&](const auto& each) { return each.first->end() <= piece.offset_elements; });
  Layout layout = {std::vector<KeyCounts>(piece.before + piece.size_elements + piece.after)};
  const std::span<std::byte> head = std::as_writable_bytes(std::span(layout.counts));
  RETURN_IF_ERROR(reader_.ReadBytes(piece.file, piece.position, head));
  layout.positions = {piece.position + std::ssize(head)};
  for (const KeyCounts counts : layout.counts) {
    if (std::min(counts.rows, counts.waiting) < 0 ||
        std::max(counts.rows, counts.waiting) > kMaxKeysOfAShard) {
      return Misfit(table_);
    }
    layout.positions.push_back(layout.positions.back() +
                               KeyShard::Bytes(counts, table_.row_bytes(), is_change));
    if (layout.positions.back() > manifest_.files[piece.file].bytes) return Misfit(table_);
  }
  return &(layouts_[&piece] = std::move(layout));
}

absl::StatusOr<KeyShard> TableReader::ReadStored(const Piece& piece, bool is_change,
                                                 int64_t shard) {
  ASSIGN_OR_RETURN(const Layout* const layout, LayoutOf(piece, is_change));
  const int64_t index = IndexIn(piece, shard);
  const int64_t position = layout->positions[index];
  const std::span<std::byte> bytes = std::as_writable_bytes(
      std::span(memory_.emplace_back((layout->positions[index + 1] - position) / sizeof(int64_t))));
  RETURN_IF_ERROR(reader_.ReadBytes(piece.file, position, bytes));
  const KeyShard read(bytes.data(), layout->counts[index]);
  const auto belongs = [&](int64_t key) { return ShardOfCode(CodeOfKey(key)) == shard; };
  if (!std::ranges::all_of(read.keys(), belongs)) return Misfit(table_);
  return read;
}

absl::StatusOr<TableReader::Mentions> TableReader::Collect(int64_t shard,
                                                           std::span<const Change* const> changes) {
  memory_.clear();
  int64_t later_steps = 0;
  for (const Change* change : changes) later_steps += change->steps;
  Mentions mentions;
  for (const Change* change : changes) {
    later_steps -= change->steps;
    ASSIGN_OR_RETURN(const KeyShard read, ReadStored(change->piece, true, shard));
    const Presence* const earlier = read.EarlierPresences(table_.row_bytes());
    for (int64_t i = 0; i < read.counts().keys(); ++i) {
      Mention& mention =
          mentions.try_emplace(read.keys()[i], Mention{read, i, 0, earlier[i]}).first->second;
      mention = {read, i, later_steps, mention.earlier};
    }
  }
  return mentions;
}

absl::StatusOr<KeyCounts> TableReader::Count(int64_t shard) {
  const Piece& piece = PieceOf(shard);
  ASSIGN_OR_RETURN(const Layout* const layout, LayoutOf(piece, false));
  KeyCounts counts = layout->counts[IndexIn(piece, shard)];
  ASSIGN_OR_RETURN(const Mentions mentions, Collect(shard, UnmergedChangesAt(shard)));
  for (const auto& [key, mention] : mentions) {
    counts.Add(mention.earlier, -1);
    counts.Add(mention.shard.PresenceOf(mention.index), 1);
  }
  if (std::min(counts.rows, counts.waiting) < 0) return Misfit(table_);
  return counts;
}

absl::StatusOr<KeyCounts> TableReader::CountAll() {
  KeyCounts all;
  for (int64_t shard = 0; shard < Hashing::kShards; ++shard) {
    ASSIGN_OR_RETURN(const KeyCounts counts, Count(shard));
    all.rows += counts.rows;
    all.waiting += counts.waiting;
  }
  return all;
}

// It leaves out the keys that are gone.
KeyShard TableReader::Pack(std::span<const Mention> keys) {
  KeyCounts counts;
  for (const Mention& key : keys) counts.Add(key.shard.PresenceOf(key.index), 1);
  std::vector<int64_t>& memory =
      memory_.emplace_back(KeyShard::Bytes(counts, table_.row_bytes()) / sizeof(int64_t));
  const KeyShard packed(reinterpret_cast<std::byte*>(memory.data()), counts);
  const int64_t unit = DataTypeBytes(table_.dtype);
  int64_t next_row = 0;
  int64_t next_waiting = counts.rows;
  for (const auto& [from, index, later_steps, earlier] : keys) {
    const Presence presence = from.PresenceOf(index);
    if (presence == Presence::kAbsent) continue;
    const int64_t to = presence == Presence::kHasRow ? next_row++ : next_waiting++;
    packed.keys()[to] = from.keys()[index];
    packed.idle_steps()[to] = static_cast<int32_t>(std::min<int64_t>(
        from.idle_steps()[index] + later_steps, std::numeric_limits<int32_t>::max()));
    packed.sightings()[to] = from.sightings()[index];
    if (presence != Presence::kHasRow) continue;
    int64_t before = 0;
    for (const SavedColumn& column : table_.columns) {
      const int64_t bytes = column.width * unit;
      std::memcpy(packed.Column(before) + to * bytes, from.Column(before) + index * bytes, bytes);
      before += bytes;
    }
  }
  return packed;
}

absl::StatusOr<KeyShard> TableReader::Read(int64_t shard) {
  const std::vector<const Change*> changes = UnmergedChangesAt(shard);
  ASSIGN_OR_RETURN(const Mentions mentions, Collect(shard, changes));
  ASSIGN_OR_RETURN(const KeyShard base, ReadStored(PieceOf(shard), false, shard));
  if (changes.empty()) return base;
  int64_t steps = 0;
  for (const Change* change : changes) steps += change->steps;
  std::vector<Mention> keys;
  keys.reserve(base.counts().keys() + mentions.size());
  for (int64_t i = 0; i < base.counts().keys(); ++i) {
    if (!mentions.contains(base.keys()[i])) keys.push_back({base, i, steps});
  }
  for (const auto& each : mentions) keys.push_back(each.second);
  return Pack(keys);
}

RowSet TableReader::RowsOf(std::span<const Mention> keys, size_t columns) const {
  std::vector<std::pair<int64_t, const Mention*>> by_code;
  by_code.reserve(keys.size());
  for (const Mention& key : keys)
    by_code.emplace_back(CodeOfKey(key.shard.keys()[key.index]), &key);
  std::ranges::sort(by_code);
  RowSet rows;
  for (const auto& each : by_code) rows.ids.push_back(each.first);
  int64_t before = 0;
  for (const SavedColumn& column : std::span(table_.columns).first(columns)) {
    const int64_t bytes = column.width * DataTypeBytes(table_.dtype);
    std::byte* out = rows.columns.emplace_back(keys.size() * bytes).data();
    for (const auto& [code, key] : by_code) {
      out = std::copy_n(key->shard.Column(before) + key->index * bytes, bytes, out);
    }
    before += bytes;
  }
  return rows;
}

absl::StatusOr<RowSet> TableReader::ReadRows(int64_t shard, size_t columns) {
  ASSIGN_OR_RETURN(const KeyShard read, Read(shard));
  std::vector<Mention> keys;
  keys.reserve(read.counts().rows);
  for (int64_t i = 0; i < read.counts().rows; ++i) keys.push_back({read, i});
  return RowsOf(keys, columns);
}

absl::StatusOr<RowSet> TableReader::ReadChanges(int64_t shard,
                                                std::span<const Change* const> changes,
                                                size_t columns) {
  ASSIGN_OR_RETURN(const Mentions mentions, Collect(shard, changes));
  std::vector<Mention> keys;
  std::vector<int64_t> removed;
  for (const auto& [key, mention] : mentions) {
    if (mention.shard.PresenceOf(mention.index) == Presence::kHasRow) {
      keys.push_back(mention);
    } else if (mention.earlier == Presence::kHasRow) {
      removed.push_back(CodeOfKey(key));
    }
  }
  std::ranges::sort(removed);
  RowSet rows = RowsOf(keys, columns);
  rows.removed = std::move(removed);
  return rows;
}

}  // namespace blockmap::checkpoint
