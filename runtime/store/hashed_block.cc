#include "runtime/store/hashed_block.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "runtime/kernels/rows.h"
#include "runtime/memory/usage.h"
#include "runtime/store/written_values.h"

namespace blockmap::update {
namespace {

using Place = kernels::Operand::Place;

constexpr size_t kAhead = 16;
constexpr int64_t kMaxRows = std::numeric_limits<int32_t>::max() - 1;
constexpr int64_t kBytesBetweenChecks = int64_t{8} << 20;
// For other tables and pservers that grow meanwhile, and for ending the job in order.
constexpr int64_t kMinAvailableBytes = int64_t{256} << 20;
constexpr int64_t kMinStepsOfASweep = 8;

}  // namespace

HashedBlock::HashedBlock(const OwnedBlock& owned, std::vector<KeyColumn> columns,
                         HashedOptions options)
    : owned_(owned),
      rules_(*owned.variable->hashing),
      first_shard_(owned.first_row()),
      most_keys_of_a_shard_(rules_.max_bytes == 0
                                ? kMaxRows
                                : rules_.max_bytes / rules_.key_bytes / Hashing::kShards),
      admission_seed_(StableHash(owned.variable->name + "@admission", options.seed)),
      options_(std::move(options)),
      columns_(std::move(columns)) {
  Clear();
}

void HashedBlock::Clear() {
  indexes_.clear();
  for (int64_t i = 0; i < owned_.rows(); ++i) indexes_.emplace_back(first_shard_ + i);
  free_rows_.clear();
  crowded_shards_.clear();
  rows_ = 0;
}

absl::Status HashedBlock::Bind(std::span<BlockPass> passes,
                               std::span<const void* const> stand_ins) {
  std::vector<const void*> spills;
  for (BlockPass& pass : passes) {
    for (kernels::Operand& operand : pass.operands) {
      if (operand.place == Place::kByPosition) {
        const size_t spill = std::ranges::find(spills, operand.memory) - spills.begin();
        if (spill == spills.size()) spills.push_back(operand.memory);
        bindings_.push_back({&operand, spill});
      } else if (operand.place == Place::kByElement) {
        const size_t column = std::ranges::find(stand_ins, operand.memory) - stand_ins.begin();
        if (column == stand_ins.size()) {
          return BadInput("the update of ", Quote(owned_.variable->name),
                          " reads a tensor that has no row for each key");
        }
        operand.is_one_per_row = columns_[column].width() != owned_.row_elements;
        bindings_.push_back({&operand, column});
      }
    }
  }
  spills_.resize(spills.size());
  return absl::OkStatus();
}

void HashedBlock::Gather(std::span<const int64_t> codes, std::byte* out) const {
  const KeyColumn& table = columns_.front();
  const bool needs_admission = rules_.admit_after > 1 || rules_.admit_probability < 1;
  // In batches, so that a row is on its way from memory well before it is copied.
  std::array<int32_t, 4 * kAhead> rows{};
  for (size_t first = 0; first < codes.size(); first += rows.size()) {
    const size_t end = std::min(codes.size(), first + rows.size());
    for (size_t i = first; i < end; ++i) {
      if (const size_t later = i + kAhead; later < codes.size()) {
        IndexOf(ShardOfCode(codes[later])).Prefetch(codes[later]);
      }
      const Entry entry = IndexOf(ShardOfCode(codes[i])).Find(codes[i]);
      const int32_t row = rows[i - first] = entry.has_row() && !IsExpired(entry) ? entry.row() : -1;
      if (row >= 0) __builtin_prefetch(table.Row(row));
    }
    kernels::WithRowBytes(table.row_bytes(), [&](auto bytes) {
      for (size_t i = first; i < end; ++i) {
        if (rows[i - first] >= 0) {
          std::memcpy(out + i * bytes, table.Row(rows[i - first]), bytes);
        } else if (needs_admission) {
          std::memset(out + i * bytes, 0, bytes);
        } else {
          table.WriteFirstValues(KeyOfCode(codes[i]), out + i * bytes);
        }
      }
    });
  }
}

bool HashedBlock::Admits(int64_t code, int64_t sightings) const {
  return sightings >= rules_.admit_after &&
         (rules_.admit_probability >= 1 ||
          RandomFraction(RandomBits(admission_seed_, code), sightings) < rules_.admit_probability);
}

absl::Status HashedBlock::CheckMemoryIfDue() {
  if (added_keys_ <= added_at_next_check_) return absl::OkStatus();
  added_at_next_check_ = added_keys_ + kBytesBetweenChecks / rules_.key_bytes;
  const int64_t snapshot = snapshot_bytes_;  // First, since it is freed before this is reset.
  const bool is_over_limit =
      options_.most_resident_bytes && ResidentBytes() - snapshot > *options_.most_resident_bytes;
  if (!is_over_limit && AvailableBytes() >= kMinAvailableBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the hashed table ", Quote(owned_.variable->name), " cannot grow, since ",
      is_over_limit ? "--pserver-memory is used up" : "the machine's memory is nearly used up",
      "; use more pservers, or give the table max_memory or evict_after"));
}

absl::Status HashedBlock::MakeRoom(int64_t new_rows) {
  const int64_t rows = rows_ + std::max<int64_t>(0, new_rows - std::ssize(free_rows_));
  if (rows > kMaxRows) {
    return absl::ResourceExhaustedError(absl::StrCat("a block of ", Quote(owned_.variable->name),
                                                     " may have ", kMaxRows,
                                                     " rows; resume on more pservers"));
  }
  for (KeyColumn& column : columns_) RETURN_IF_ERROR(column.Reserve(rows));
  return absl::OkStatus();
}

int32_t HashedBlock::TakeRow() {
  if (free_rows_.empty()) return static_cast<int32_t>(rows_++);
  const int32_t row = free_rows_.back();
  free_rows_.pop_back();
  return row;
}

void HashedBlock::Forget(const Entry& entry) {
  if (entry.has_row()) free_rows_.push_back(entry.row());
}

void HashedBlock::NoteIfCrowded(int64_t shard) {
  if (IndexOf(shard).size() > most_keys_of_a_shard_ &&
      (crowded_shards_.empty() || crowded_shards_.back() != shard)) {
    crowded_shards_.push_back(shard);
  }
}

absl::Status HashedBlock::Touch(std::span<const int64_t> codes, std::vector<int64_t>& rows) {
  RETURN_IF_ERROR(MakeRoom(std::ssize(codes)));
  if (rows.capacity() < codes.size()) rows.reserve(codes.size() * 5 / 4);
  rows.resize(codes.size());
  for (size_t i = 0; i < codes.size(); ++i) {
    if (const size_t later = i + kAhead; later < codes.size()) {
      IndexOf(ShardOfCode(codes[later])).Prefetch(codes[later]);
    }
    const int64_t code = codes[i];
    Entry& entry = IndexOf(ShardOfCode(code)).FindOrAdd(code);
    added_keys_ += entry.is_empty() ? 1 : 0;
    if (!entry.is_empty() && IsExpired(entry)) Forget(std::exchange(entry, {.code = code}));
    entry.last_step = step_ + 1;
    if (entry.has_row()) {
      rows[i] = entry.row();
      continue;
    }
    const int32_t row = TakeRow();
    rows[i] = row;
    for (const KeyColumn& column : columns_)
      column.WriteFirstValues(KeyOfCode(code), column.Row(row));
    const int64_t sightings = std::min(1 - int64_t{entry.place}, kMaxRows);
    entry.place = Admits(code, sightings) ? row + 1 : static_cast<int32_t>(-sightings);
    if (!entry.has_row()) borrowed_rows_.push_back(row);
    NoteIfCrowded(ShardOfCode(code));
  }
  for (GrowingArray& spill : spills_) {
    RETURN_IF_ERROR(spill.Reserve(std::ssize(codes) * owned_.row_bytes()));
  }
  for (const Binding& each : bindings_) {
    each.operand->memory = each.operand->place == Place::kByPosition ? spills_[each.index].data()
                                                                     : columns_[each.index].Row(0);
  }
  return absl::OkStatus();
}

void HashedBlock::RemoveExpired(KeyIndex& index) {
  if (rules_.evict_after == 0) return;
  index.RemoveIf([&](const Entry& entry) {
    if (IsExpired(entry)) Forget(entry);
    return IsExpired(entry);
  });
}

// A sixteenth more than it must, so that this is not needed again in every step.
void HashedBlock::EvictLeastRecent(KeyIndex& index) {
  const auto age = [&](const Entry& entry) { return std::pair(IdleSteps(entry), entry.code); };
  std::vector<std::pair<int32_t, int64_t>> ages;
  ages.reserve(index.size());
  for (const Entry& entry : index.entries()) {
    if (!entry.is_empty()) ages.push_back(age(entry));
  }
  const auto first_to_go = ages.begin() + (most_keys_of_a_shard_ - most_keys_of_a_shard_ / 16);
  std::ranges::nth_element(ages, first_to_go);
  index.RemoveIf([&](const Entry& entry) {
    if (age(entry) >= *first_to_go) Forget(entry);
    return age(entry) >= *first_to_go;
  });
}

absl::Status HashedBlock::EnforceCap() {
  for (const int64_t shard : crowded_shards_) {
    KeyIndex& index = IndexOf(shard);
    RemoveExpired(index);
    if (index.size() <= most_keys_of_a_shard_) continue;
    if (!rules_.evicts_when_full) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the hashed table ", Quote(owned_.variable->name), " is full: its max_memory of ",
          BytesText(rules_.max_bytes), " gives each of ", Hashing::kShards, " shards room for ",
          Counted(most_keys_of_a_shard_, "key"), ", and shard ", shard, " has ", index.size(),
          R"(; raise max_memory, or set "when_full": "evict" or evict_after)"));
    }
    EvictLeastRecent(index);
    if (!std::exchange(has_evicted_at_cap_, true) && options_.log) {
      options_.log(absl::StrCat("warning: the hashed table ", Quote(owned_.variable->name),
                                " has reached its max_memory of ", BytesText(rules_.max_bytes),
                                ", and drops the keys that have been idle longest"));
    }
  }
  crowded_shards_.clear();
  return absl::OkStatus();
}

void HashedBlock::EndStep() {
  ++step_;
  free_rows_.insert(free_rows_.end(), borrowed_rows_.begin(), borrowed_rows_.end());
  borrowed_rows_.clear();
  // Each shard once in so many steps, so that expired keys add a quarter to the live ones.
  const size_t period = std::max(rules_.evict_after / 4, kMinStepsOfASweep);
  for (size_t i = step_ % period; rules_.evict_after != 0 && i < indexes_.size(); i += period) {
    RemoveExpired(indexes_[i]);
  }
  shortage_.Update(EnforceCap());
  shortage_.Update(CheckMemoryIfDue());
}

absl::Status HashedBlock::Assign(int64_t code, std::span<const std::byte* const> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] == nullptr) continue;
    RETURN_IF_ERROR(CheckHasNoNan(columns_[i].name(), owned_.variable->dtype,
                                  {values[i], values[i] + columns_[i].row_bytes()}));
  }
  RETURN_IF_ERROR(MakeRoom(1));
  Entry& entry = IndexOf(ShardOfCode(code)).FindOrAdd(code);
  const bool is_new = !entry.has_row() || IsExpired(entry);
  if (!entry.has_row()) entry.place = TakeRow() + 1;
  added_keys_ += is_new ? 1 : 0;
  entry.last_step = step_;
  for (size_t i = 0; i < columns_.size(); ++i) {
    const KeyColumn& column = columns_[i];
    if (i < values.size() && values[i] != nullptr) {
      std::memcpy(column.Row(entry.row()), values[i], column.row_bytes());
    } else if (is_new) {
      column.WriteFirstValues(KeyOfCode(code), column.Row(entry.row()));
    }
  }
  NoteIfCrowded(ShardOfCode(code));
  return CheckMemoryIfDue();
}

void HashedBlock::Retain(int64_t shard, std::span<const int64_t> codes) {
  IndexOf(shard).RemoveIf([&](const Entry& entry) {
    const bool goes = !std::ranges::binary_search(codes, entry.code);
    if (goes) Forget(entry);
    return goes;
  });
}

std::span<const std::byte> HashedBlock::ValuesOf(int64_t code, size_t column) const {
  const std::byte* const row = columns_[column].Row(IndexOf(ShardOfCode(code)).Find(code).row());
  return {row, row + columns_[column].row_bytes()};
}

void HashedBlock::ListCodes(int64_t shard, std::vector<int64_t>& codes) const {
  const int64_t before = std::ssize(codes);
  for (const Entry& entry : IndexOf(shard).entries()) {
    if (entry.has_row() && IsLive(entry)) codes.push_back(entry.code);
  }
  std::sort(codes.begin() + before, codes.end());
}

checkpoint::KeyCounts HashedBlock::Count(int64_t shard) const {
  checkpoint::KeyCounts counts;
  for (const Entry& entry : IndexOf(shard).entries()) {
    if (IsLive(entry)) ++(entry.has_row() ? counts.rows : counts.waiting);
  }
  return counts;
}

void HashedBlock::Save(int64_t shard, const checkpoint::KeyShard& out) const {
  std::vector<int32_t> rows;
  int64_t next_waiting = out.counts().rows;
  for (const Entry& entry : IndexOf(shard).entries()) {
    if (!IsLive(entry)) continue;
    const int64_t i = entry.has_row() ? std::ssize(rows) : next_waiting++;
    out.keys()[i] = KeyOfCode(entry.code);
    out.idle_steps()[i] = IdleSteps(entry);
    out.sightings()[i] = std::max(0, -entry.place);
    if (entry.has_row()) rows.push_back(entry.row());
  }
  int64_t before = 0;
  for (const KeyColumn& column : columns_) {
    kernels::GatherRows<int32_t>(column.Row(0), rows, column.row_bytes(), out.Column(before));
    before += column.row_bytes();
  }
}

absl::Status HashedBlock::Load(int64_t shard, const checkpoint::KeyShard& saved) {
  RETURN_IF_ERROR(MakeRoom(saved.counts().rows));
  KeyIndex& index = IndexOf(shard);
  if (saved.counts().keys() > 0) index.Reserve(saved.counts().keys());
  for (int64_t i = 0; i < saved.counts().keys(); ++i) {
    Entry& entry = index.FindOrAdd(CodeOfKey(saved.keys()[i]));
    entry.last_step = step_ - std::max(saved.idle_steps()[i], 0);
    entry.place = i < saved.counts().rows ? TakeRow() + 1 : -std::max(saved.sightings()[i], 1);
    if (!entry.has_row()) continue;
    int64_t before = 0;
    for (const KeyColumn& column : columns_) {
      const int64_t bytes = column.row_bytes();
      std::memcpy(column.Row(entry.row()), saved.Column(before) + i * bytes, bytes);
      before += bytes;
    }
  }
  added_keys_ += saved.counts().keys();
  NoteIfCrowded(shard);
  return CheckMemoryIfDue();
}

}  // namespace blockmap::update
