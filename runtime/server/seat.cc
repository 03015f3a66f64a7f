#include "runtime/server/seat.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"

namespace blockmap::server {

using protocol::Header;
using protocol::Kind;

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

Seat::Seat(const update::Shard& shard, const TrainerArena& layout, int rank, RowProfile* profile)
    : shard_(shard), layout_(layout), profile_(profile), contribution_{.rank = rank} {}

const OwnedBlock* Seat::FindBlock(int index) const {
  const std::vector<OwnedBlock>& blocks = shard_.arena().blocks;
  return index >= 0 && index < std::ssize(blocks) ? &blocks[index] : nullptr;
}

std::byte* Seat::PlaceOf(const OwnedBlock& owned) const {
  return memory_ + (shares_memory_ ? layout_.offsets[owned.variable_index] + owned.offset_bytes()
                                   : owned.arena_offset);
}

absl::StatusOr<std::byte*> Seat::SharedRows(const OwnedBlock& owned, int64_t place,
                                            int64_t rows) const {
  const TrainerArena::RowRoom& room = layout_.row_rooms[owned.variable_index];
  if (!shares_memory_ || place <= room.offset || (place - 1) % owned.element_bytes != 0 ||
      place - 1 - room.offset > 2 * room.bytes - rows * owned.row_bytes()) {
    return BadInput("its rows of ", Quote(owned.block->name), " lie outside their room");
  }
  return memory_ + place - 1;
}

// In runs of whole pages, since a page can be pinned only once.
void Seat::PinGradients(bool read_only) {
  const int64_t page = PageBytes();
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (const OwnedBlock& owned : shard_.arena().blocks) {
    if (owned.variable->push_rows || owned.variable->pull_rows) continue;
    const int64_t start = PlaceOf(owned) - memory_;
    if (runs.empty() || runs.back().second < start / page) runs.emplace_back(start / page, 0);
    runs.back().second = (start + owned.bytes() + page - 1) / page;
  }
  for (const auto& [first, end] : runs) {
    pins_.push_back(shard_.device().Pin({memory_ + first * page, memory_ + end * page}, read_only));
  }
}

absl::Status Seat::Reserve(protocol::Peer& trainer) {
  const int descriptor = trainer.link->peer_memory();
  shares_memory_ = descriptor >= 0;
  const bool only_reads = shares_memory_ && layout_.shared_bytes == layout_.bytes;
  const auto access = only_reads ? Mapping::Access::kRead : Mapping::Access::kWrite;
  pins_.clear();
  peers_memory_ = {};
  if (shares_memory_) {
    ASSIGN_OR_RETURN(peers_memory_, Mapping::OfPeer(descriptor, layout_.shared_bytes, access));
  } else if (own_memory_.data() == nullptr) {
    ASSIGN_OR_RETURN(own_memory_, Mapping::Private(shard_.arena().bytes));
  }
  memory_ = (shares_memory_ ? peers_memory_ : own_memory_).data();
  PinGradients(only_reads);
  contribution_.gradients.clear();
  for (const OwnedBlock& owned : shard_.arena().blocks) {
    contribution_.gradients.push_back({owned.variable->pull_rows ? nullptr : PlaceOf(owned)});
  }
  contribution_.scalars.resize(shard_.compiled().received_scalars.size());
  rows_.resize(shard_.arena().blocks.size());
  peer = &trainer;
  state = State::kReserved;
  return absl::OkStatus();
}

void Seat::Open(const Header& header) {
  contribution_.step = header.step;
  contribution_.samples = header.size;
  counts_samples = header.index == protocol::kCountedSamples;
  contribution_.rate = protocol::FromField(header.offset);
  contribution_.closed = false;
  contribution_.arrived_elements.assign(rows_.size(), 0);
  contribution_.is_absent.assign(rows_.size(), false);
  for (kernels::Source& source : contribution_.gradients) source.row_count = 0;
  has_scalar_.assign(contribution_.scalars.size(), false);
  missing_scalars_ = has_scalar_.size();
  state = State::kOpen;
}

absl::Status Seat::TakeScalar(const Header& header) {
  if (header.index < 0 || header.index >= std::ssize(has_scalar_) || has_scalar_[header.index]) {
    return BadInput("scalar ", header.index, " is unknown or repeated");
  }
  has_scalar_[header.index] = true;
  --missing_scalars_;
  contribution_.scalars[header.index] = protocol::FromField(header.offset);
  return absl::OkStatus();
}

absl::StatusOr<std::span<std::byte>> Seat::PlaceGradient(const Header& header) {
  const OwnedBlock* owned = FindBlock(header.index);
  const bool by_rows = header.kind == Kind::kGradientRows;
  if (owned == nullptr || owned->variable->frozen() || owned->variable->push_rows != by_rows) {
    return BadInput("block ", header.index, " takes no such gradient");
  }
  const int64_t arrived = contribution_.arrived_elements[header.index];
  int64_t room = owned->block->size_elements - arrived;
  if (by_rows && room > 0) room = owned->most_ids();
  if ((!by_rows && header.offset != arrived) || header.size <= 0 || header.size > room) {
    return BadInput("its gradient of ", Quote(owned->block->name), " is repeated or out of range");
  }
  if (!by_rows) {
    const bool is_in_place = shares_memory_ || header.step != 0;
    return std::span(PlaceOf(*owned) + header.offset * owned->element_bytes,
                     is_in_place ? 0 : header.size * owned->element_bytes);
  }
  const size_t bytes =
      header.size * (sizeof(int64_t) + (header.offset != 0 ? 0 : owned->row_bytes()));
  std::vector<int64_t>& rows = rows_[header.index];
  if (rows.size() * sizeof(int64_t) < bytes) rows.resize(bytes / sizeof(int64_t) * 5 / 4 + 1);
  return std::as_writable_bytes(std::span(rows)).first(bytes);
}

absl::Status Seat::TakeGradient(const Header& header) {
  const OwnedBlock& owned = *FindBlock(header.index);
  int64_t& arrived = contribution_.arrived_elements[header.index];
  if (header.kind == Kind::kGradient) {
    arrived += header.size;
    if (shares_memory_) uncounted_.bytes_in += header.size * owned.element_bytes;
    return absl::OkStatus();
  }
  const int64_t* ids = rows_[header.index].data();
  RETURN_IF_ERROR(CheckRows({ids, ids + header.size}, owned));
  const void* values = ids + header.size;
  if (header.offset != 0) {
    ASSIGN_OR_RETURN(values, SharedRows(owned, header.offset, header.size));
    uncounted_.bytes_in += header.size * owned.row_bytes();
  }
  if (profile_ != nullptr) profile_->Count(header.index, {ids, ids + header.size});
  contribution_.gradients[header.index] = {values, ids, header.size};
  arrived = owned.block->size_elements;
  return absl::OkStatus();
}

absl::StatusOr<std::span<std::byte>> Seat::PlaceOffer(const Header& header) {
  const OwnedBlock* owned = FindBlock(header.index);
  if (owned == nullptr || owned->variable->frozen() || owned->variable->push_rows ||
      shares_memory_ || header.offset < 0 || header.size <= 0 ||
      header.size > owned->block->size_elements - header.offset) {
    return BadInput("block ", header.index, " takes no such offer");
  }
  return std::span(PlaceOf(*owned) + header.offset * owned->element_bytes,
                   header.size * owned->element_bytes);
}

absl::Status Seat::TakeAbsence(const Header& header) {
  const OwnedBlock* owned = FindBlock(header.index);
  if (owned == nullptr || contribution_.arrived_elements[header.index] != 0) {
    return BadInput("block ", header.index, " is unknown, or has a gradient already");
  }
  contribution_.arrived_elements[header.index] = owned->block->size_elements;
  contribution_.is_absent[header.index] = true;
  return absl::OkStatus();
}

absl::Status Seat::Close() {
  if (contribution_.samples > 0 && !has_scalars()) return BadInput("its step lacks a scalar");
  for (size_t block = 0; contribution_.samples > 0 && block < rows_.size(); ++block) {
    const OwnedBlock& owned = shard_.arena().blocks[block];
    int64_t& arrived = contribution_.arrived_elements[block];
    if (owned.variable->push_rows || owned.variable->frozen()) arrived = owned.block->size_elements;
    if (arrived != owned.block->size_elements) {
      return BadInput("its step lacks the gradient of ", Quote(owned.block->name));
    }
  }
  contribution_.closed = true;
  state = State::kClosed;
  return absl::OkStatus();
}

void Seat::SendValues(int block, int64_t begin, int64_t end, protocol::Outbox& outbox) {
  const OwnedBlock& owned = shard_.arena().blocks[block];
  if (owned.variable->pull_rows) return;
  const int64_t unit = owned.element_bytes;
  const std::byte* values = shard_.values(block).data();
  // The next async step changes the values while the trainer still reads them. Over a link, the
  // copy takes the place of the trainer's gradient, which has been used.
  if (shard_.map().mode == Mode::kAsync) {
    std::byte* copy = PlaceOf(owned) + (shares_memory_ ? layout_.bytes : 0);
    std::memcpy(copy + begin * unit, values + begin * unit, (end - begin) * unit);
    values = copy;
  }
  if (shares_memory_) {
    uncounted_.bytes_out += (end - begin) * unit;
    return;
  }
  for (int64_t size = 0; begin < end; begin += size) {
    size = std::min(end - begin, protocol::kChunkBytes / unit);
    outbox.Lend({.kind = Kind::kValues, .index = block, .offset = begin, .size = size},
                {values + begin * unit, static_cast<size_t>(size * unit)});
  }
}

absl::Status Seat::SendRows(const Header& header, protocol::Bytes ids, protocol::Outbox& outbox) {
  const OwnedBlock* owned = FindBlock(header.index);
  if (owned == nullptr) return BadInput("there is no block ", header.index);
  const std::span<const int64_t> rows = protocol::ItemsOf<int64_t>(ids);
  RETURN_IF_ERROR(CheckRows(rows, *owned));
  // A trainer that has finished reads rows only to export them.
  if (profile_ != nullptr && !finished) profile_->Count(header.index, rows);
  const Header answer = {.kind = Kind::kRows, .index = header.index, .offset = header.offset};
  const int64_t bytes = std::ssize(rows) * owned->row_bytes();
  std::byte* out = nullptr;
  if (header.size == 0) {
    out = outbox.Reserve(answer, bytes).data();
  } else {
    ASSIGN_OR_RETURN(out, SharedRows(*owned, header.size, std::ssize(rows)));
    uncounted_.bytes_out += bytes;
    outbox.Add(answer);
  }
  shard_.GatherRows(header.index, rows, out);
  return absl::OkStatus();
}

TrainerTotals Seat::totals() const {
  TrainerTotals totals = uncounted_;
  totals.wait_seconds = std::chrono::duration<double>(waited).count();
  if (peer != nullptr) {
    totals.bytes_in += peer->received_bytes;
    totals.bytes_out += peer->link->outbox.added_bytes();
  }
  return totals;
}

void Seat::Detach() {
  if (state == State::kReserved) {
    state = State::kVacant;
  } else {
    uncounted_ = totals();
  }
  peer = nullptr;
  arriving_state = {};
  wish = Wish::kNone;
  meeting.reset();
  is_postponing = false;
}

std::string TrainersWhere(const std::vector<Seat>& seats,
                          absl::FunctionRef<bool(const Seat&)> wanted) {
  std::vector<int> ranks;
  for (const Seat& seat : seats) {
    if (wanted(seat)) ranks.push_back(seat.contribution().rank);
  }
  if (ranks.empty()) return "";
  // Few enough are each named in full, so that a search for "trainer 1" finds them.
  if (ranks.size() > 4) return absl::StrCat("trainers ", IndexRanges(ranks));
  return absl::StrCat("trainer ", absl::StrJoin(ranks, ", trainer "));
}

}  // namespace blockmap::server
