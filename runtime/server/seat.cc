#include "runtime/server/seat.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::server {
namespace {

using protocol::Header;
using protocol::Kind;

absl::Status CheckRows(std::span<const int64_t> rows, const OwnedBlock& owned) {
  if (!rows.empty() && (rows.front() < 0 || rows.back() >= owned.rows() ||
                        std::ranges::adjacent_find(rows, std::greater_equal()) != rows.end())) {
    return BadInput("its rows of ", Quote(owned.block->name), " are out of order or out of range");
  }
  return absl::OkStatus();
}

}  // namespace

Seat::Seat(const update::Shard& shard, const TrainerArena& layout, int rank)
    : shard_(shard), layout_(layout), contribution_{.rank = rank} {}

const OwnedBlock* Seat::FindBlock(int index) const {
  const std::vector<OwnedBlock>& blocks = shard_.arena().blocks;
  return index >= 0 && index < std::ssize(blocks) ? &blocks[index] : nullptr;
}

std::byte* Seat::PlaceOf(const OwnedBlock& owned) const {
  return memory_.data() + (shares_memory_
                               ? layout_.offsets[owned.variable_index] + owned.offset_bytes()
                               : owned.arena_offset);
}

absl::Status Seat::Reserve(protocol::Peer& trainer) {
  const int descriptor = trainer.link->peer_memory();
  shares_memory_ = descriptor >= 0;
  const auto access =
      shard_.map().mode == Mode::kAsync ? Mapping::Access::kWrite : Mapping::Access::kRead;
  pin_.reset();
  ASSIGN_OR_RETURN(memory_, shares_memory_
                                ? Mapping::OfPeer(descriptor, layout_.shared_bytes, access)
                                : Mapping::Private(shard_.arena().bytes));
  pin_ = shard_.device().Pin(memory_.bytes(), shares_memory_ && access == Mapping::Access::kRead);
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
  contribution_.rate = protocol::FromField(header.offset);
  contribution_.closed = false;
  contribution_.arrived_elements.assign(rows_.size(), 0);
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
  const int64_t room =
      (owned->block->size_elements - arrived) / (by_rows ? owned->row_elements : 1);
  if (header.offset != arrived || header.size <= 0 || header.size > room) {
    return BadInput("its gradient of ", Quote(owned->block->name), " is repeated or out of range");
  }
  if (!by_rows) {
    return std::span(PlaceOf(*owned) + header.offset * owned->element_bytes,
                     shares_memory_ ? 0 : header.size * owned->element_bytes);
  }
  const size_t bytes = header.size * (sizeof(int64_t) + owned->row_bytes());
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
  contribution_.gradients[header.index] = {ids + header.size, ids, header.size};
  arrived = owned.block->size_elements;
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

absl::Status Seat::SendRows(const Header& header, protocol::Bytes ids,
                            protocol::Outbox& outbox) const {
  const OwnedBlock* owned = FindBlock(header.index);
  if (owned == nullptr) return BadInput("there is no block ", header.index);
  const std::span<const int64_t> rows = protocol::ItemsOf<int64_t>(ids);
  RETURN_IF_ERROR(CheckRows(rows, *owned));
  const std::span<std::byte> out =
      outbox.Reserve({.kind = Kind::kRows, .index = header.index, .offset = header.offset},
                     std::ssize(rows) * owned->row_bytes());
  shard_.device().GatherRows(shard_.values(header.index).data(), rows, owned->row_bytes(),
                             out.data());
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
}

}  // namespace blockmap::server
