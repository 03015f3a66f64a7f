#include "runtime/server/trainer_memory.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"

namespace blockmap::server {

absl::StatusOr<std::shared_ptr<TrainerMemory>> TrainerMemory::Create(const Host& host,
                                                                     int descriptor) {
  std::shared_ptr<TrainerMemory> memory(new TrainerMemory(host, descriptor >= 0));
  ASSIGN_OR_RETURN(
      memory->mapping_,
      memory->is_shared_
          ? Mapping::OfPeer(descriptor, host.trainer_layout.shared_bytes, Mapping::Access::kWrite)
          : Mapping::Private(host.shard.arena().bytes));
  return memory;
}

std::byte* TrainerMemory::GradientOf(const OwnedBlock& owned) const {
  if (!is_shared_) return mapping_.data() + owned.arena_offset;
  return mapping_.data() + host_.trainer_layout.offsets[owned.variable_index] +
         owned.offset_bytes();
}

std::byte* TrainerMemory::AnswerFor(const OwnedBlock& owned) const {
  return GradientOf(owned) + (is_shared_ ? host_.trainer_layout.bytes : 0);
}

absl::StatusOr<std::byte*> TrainerMemory::SharedRows(const OwnedBlock& owned,
                                                     const wire::Header& header) const {
  const TrainerArena::RowRoom& room = host_.trainer_layout.row_rooms[owned.variable_index];
  const int64_t offset = header.shared_offset;
  const int64_t row_bytes = RowBytesIn(header, owned);
  if (!is_shared_ || offset < room.offset || offset % (row_bytes / owned.row_elements) != 0 ||
      offset - room.offset > 2 * room.bytes - header.size * row_bytes) {
    return BadInput("its rows of ", Quote(owned.block->name), " lie outside their room");
  }
  return mapping_.data() + offset;
}

// In runs of whole pages, since a page can be pinned only once.
void TrainerMemory::PinOnce() {
  if (std::exchange(is_pinned_, true)) return;
  const int64_t page = PageBytes();
  std::byte* const base = mapping_.data();
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (const OwnedBlock& owned : host_.blocks()) {
    if (owned.variable->push_rows || owned.variable->pull_rows) continue;
    const int64_t start = GradientOf(owned) - base;
    if (runs.empty() || runs.back().second < start / page) runs.emplace_back(start / page, 0);
    runs.back().second = (start + owned.bytes() + page - 1) / page;
  }
  for (const auto& [first, end] : runs) {
    pins_.push_back(host_.shard.device().Pin({base + first * page, base + end * page}));
  }
}

int64_t RowBytesIn(const wire::Header& header, const OwnedBlock& owned) {
  return header.precision == wire::Precision::kExact ? owned.row_bytes() : owned.row_bytes() / 2;
}

absl::Status CheckRows(std::span<const int64_t> rows, const OwnedBlock& owned) {
  const auto is_owned = [&](int64_t id) {
    return owned.variable->hashing ? owned.HasRow(ShardOfCode(id)) : id >= 0 && id < owned.rows();
  };
  if (!rows.empty() && (!is_owned(rows.front()) || !is_owned(rows.back()) ||
                        std::ranges::adjacent_find(rows, std::greater_equal()) != rows.end())) {
    return BadInput("its rows of ", Quote(owned.block->name), " are out of order or out of range");
  }
  return absl::OkStatus();
}

}  // namespace blockmap::server
