#include "runtime/server/block_source.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "base/status.h"

namespace blockmap::server {
namespace {

// An update waits for an answer that is being read, so each takes about a millisecond.
constexpr int64_t kAnswerBytes = int64_t{2} << 20;
constexpr int64_t kScannedRows = int64_t{1} << 20;
constexpr int64_t kScannedShards = 32;

}  // namespace

bool ChangesByRows(const update::Shard& shard, const update::Holding& holding) {
  if (holding.block < 0) return false;
  const Variable& variable = *shard.arena().blocks[holding.block].variable;
  return (variable.push_rows || variable.pull_rows) && holding.persistable->shape == variable.shape;
}

void BlockSource::SetStamps(bool is_on) {
  if (std::exchange(is_open_, is_on) == is_on) return;
  holdings_.clear();
  for (const update::Holding& holding : host_.shard.Holdings()) {
    if (is_on) holdings_.emplace(holding.persistable - host_.map().persistables.data(), holding);
  }
  const auto set = [this, is_on] {
    for (int block = 0; block < std::ssize(host_.blocks()); ++block) {
      const OwnedBlock& owned = host_.blocks()[block];
      const Variable& variable = *owned.variable;
      if (variable.hashing || (!variable.push_rows && !variable.pull_rows)) continue;
      host_.shard.changed_rows(block).StartStamps(is_on ? owned.rows() : 0);
    }
    return absl::OkStatus();
  };
  // Without stamps a reader gets everything again, so a lack of memory is no failure.
  scheduler_.Submit(StoreTask::Access::kWrite, set, [](const absl::Status& /*result*/) {});
}

void BlockSource::ReadElements(const update::Holding& holding, const wire::Fetch& fetch,
                               Answer& answer) const {
  const int64_t start = fetch.first() - holding.offset_elements;
  const int64_t unit = holding.element_bytes;
  int64_t width = 1;
  if (ChangesByRows(host_.shard, holding)) {
    width = host_.blocks()[holding.block].row_elements;
    update::ChangedRows& changed = host_.shard.changed_rows(holding.block);
    answer.fetched.set_clock(changed.Tick());
    if (fetch.has_since() && !changed.HasAllChangedSince(fetch.since())) {
      std::vector<int64_t> rows;
      int64_t row = start / width;
      const int64_t end = row + std::min(fetch.count() / width, kScannedRows);
      for (; row < end && std::ssize(rows) * width * unit < kAnswerBytes; ++row) {
        if (changed.HasChangedSince(row, fetch.since())) rows.push_back(row);
      }
      const std::span<std::byte> out =
          wire::Reuse(answer.bytes, rows.size() * (sizeof(int64_t) + width * unit)).bytes;
      host_.shard.GatherRows(holding, rows, out.subspan(rows.size() * sizeof(int64_t)).data());
      for (int64_t& id : rows) id -= start / width;
      absl::c_copy(std::as_bytes(std::span(rows)), out.begin());
      answer.fetched.set_changed_rows(std::ssize(rows));
      return answer.fetched.set_count(row * width - start);
    }
  }
  const int64_t count =
      std::min(fetch.count(), std::max<int64_t>(kAnswerBytes / unit / width, 1) * width);
  host_.shard.Read(holding.values.subspan(start * unit, count * unit),
                   wire::Reuse(answer.bytes, count * unit).bytes.data());
  answer.fetched.set_count(count);
}

void BlockSource::ReadShards(const update::HashedBlock& table, const wire::Fetch& fetch,
                             Answer& answer) {
  const std::optional<uint32_t> since =
      fetch.has_since() ? std::optional(fetch.since()) : std::nullopt;
  std::vector<update::CopiedKeys> copies;
  size_t bytes = 0;
  while (std::ssize(copies) < std::min(fetch.count(), kScannedShards) && bytes < kAnswerBytes) {
    copies.push_back(table.Copy(fetch.first() + std::ssize(copies), since));
    bytes += copies.back().memory.size() * sizeof(int64_t);
  }
  std::byte* out = wire::Reuse(answer.bytes, bytes).bytes.data();
  for (const update::CopiedKeys& copy : copies) {
    out = absl::c_copy(std::as_bytes(std::span(copy.memory)), out);
    wire::Fetched::Shard& shard = *answer.fetched.add_shards();
    shard.set_rows(copy.counts.rows);
    shard.set_waiting(copy.counts.waiting);
    shard.set_is_whole(copy.is_whole);
  }
  answer.fetched.set_count(std::ssize(copies));
  answer.fetched.set_clock(table.clock());
}

absl::Status BlockSource::Take(const Connection& reader, const wire::Control& message) {
  const wire::Fetch& fetch = message.fetch();
  if (!is_open_ || fetch.epoch() != host_.roster.epoch) return BadInput("the copy was called off");
  if (fetch.persistable() < 0 || fetch.persistable() >= std::ssize(host_.map().persistables) ||
      fetch.count() <= 0) {
    return wire::Unexpected(message);
  }
  const auto is_within = [&](int64_t first, int64_t count, int64_t width) {
    return fetch.first() >= first && fetch.count() <= count - (fetch.first() - first) &&
           fetch.first() % width == 0 && fetch.count() % width == 0;
  };
  const auto answer = std::make_shared<Answer>();
  std::function<void()> read;
  for (const update::HashedBlock* table : host_.shard.hashed_blocks()) {
    const OwnedBlock& owned = table->owned();
    if (owned.variable->name == host_.map().persistables[fetch.persistable()].name &&
        is_within(owned.first_row(), owned.rows(), 1)) {
      read = [table, fetch, answer] { ReadShards(*table, fetch, *answer); };
    }
  }
  for (auto [each, end] = holdings_.equal_range(fetch.persistable()); each != end; ++each) {
    const update::Holding& holding = each->second;
    const int64_t width =
        ChangesByRows(host_.shard, holding) ? host_.blocks()[holding.block].row_elements : 1;
    if (is_within(holding.offset_elements, std::ssize(holding.values) / holding.element_bytes,
                  width)) {
      read = [this, holding, fetch, answer] { ReadElements(holding, fetch, *answer); };
    }
  }
  if (!read) return wire::Unexpected(message);
  const auto work = [this, read] {
    read();
    return host_.shard.CheckDevice();
  };
  const auto reply = [this, answer, handle = reader.handle()](const absl::Status& result) {
    if (*handle == nullptr) return;
    if (!result.ok()) return host_.node.Reject(**handle, result);
    (*handle)->is_owed_answer = false;
    const wire::Message fetched;
    *fetched->mutable_fetched() = answer->fetched;
    (*handle)->Send(*fetched, 0, wire::PayloadOf(answer->bytes));
  };
  scheduler_.Submit(StoreTask::Access::kRead, work, reply);
  return absl::OkStatus();
}

}  // namespace blockmap::server
