#include "runtime/server/gradient_inbox.h"

#include <limits>

#include "base/status.h"
#include "base/text.h"
#include "runtime/tensors/half.h"

namespace blockmap::server {
namespace {

bool TakesDenseGradient(const OwnedBlock& owned) {
  return !owned.variable->frozen() && !owned.variable->push_rows && !owned.variable->pull_rows;
}

bool IsWithinBlock(const OwnedBlock& owned, const wire::Header& header) {
  return header.offset >= 0 && header.size > 0 &&
         header.size <= owned.block->size_elements - header.offset;
}

absl::Status BadGradient(const OwnedBlock& owned) {
  return BadInput("its gradient of ", Quote(owned.block->name),
                  " is of the wrong kind, repeated or out of range");
}

}  // namespace

GradientInbox::GradientInbox(const Host& host, int rank, std::shared_ptr<TrainerMemory> memory)
    : host_(host),
      memory_(std::move(memory)),
      contribution_{.rank = rank},
      arrivals_(host.blocks().size()) {
  for (const OwnedBlock& owned : host.blocks()) {
    contribution_.gradients.push_back(
        {TakesDenseGradient(owned) ? memory_->GradientOf(owned) : nullptr});
  }
  contribution_.scalars.resize(host.shard.compiled().received_scalars.size());
}

void GradientInbox::Open(const wire::BeginStep& begin) {
  contribution_.step = begin.step();
  contribution_.samples = begin.samples();
  contribution_.rate = begin.has_rate() ? begin.rate() : std::numeric_limits<double>::quiet_NaN();
  contribution_.closed = is_closed_ = false;
  contribution_.arrived_elements.assign(arrivals_.size(), 0);
  contribution_.is_absent.assign(arrivals_.size(), false);
  for (kernels::Source& source : contribution_.gradients) source.row_count = 0;
  for (Arrival& arrival : arrivals_) {
    arrival = {.row_payload = std::move(arrival.row_payload),
               .widened = std::move(arrival.widened)};
  }
  changed_.clear();
  assigned_.clear();
  purpose_ = begin.purpose();
  preview_ = begin.preview();
  collectives_ = begin.has_collectives() ? std::optional(begin.collectives()) : std::nullopt;
  has_scalar_.assign(contribution_.scalars.size(), false);
  missing_scalars_ = has_scalar_.size();
  counts_samples_ = !begin.is_uncounted();
}

// The update reads the scalars of one trainer only, and only once that has sent them all.
absl::Status GradientInbox::TakeScalar(const wire::Scalar& scalar) {
  const int index = scalar.index();
  if (index < 0 || index >= std::ssize(has_scalar_) || has_scalar_[index]) {
    return BadInput("scalar ", index, " is unknown or repeated");
  }
  has_scalar_[index] = true;
  --missing_scalars_;
  contribution_.scalars[index] = scalar.value();
  return absl::OkStatus();
}

std::span<std::byte> GradientInbox::RangeOf(const OwnedBlock& owned,
                                            const wire::Header& header) const {
  return {memory_->GradientOf(owned) + header.offset * owned.element_bytes,
          static_cast<size_t>(header.size * owned.element_bytes)};
}

absl::StatusOr<wire::Destination> GradientInbox::PlaceOffer(int block,
                                                            const wire::Header& header) const {
  const OwnedBlock& owned = host_.blocks()[block];
  if (!TakesDenseGradient(owned) || memory_->is_shared() || !IsWithinBlock(owned, header)) {
    return BadGradient(owned);
  }
  return wire::Destination{RangeOf(owned, header), memory_};
}

absl::StatusOr<wire::Destination> GradientInbox::PlaceGradient(int block,
                                                               const wire::Header& header) {
  const OwnedBlock& owned = host_.blocks()[block];
  Arrival& arrival = arrivals_[block];
  const bool is_inline = header.encoding == wire::Encoding::kInline;
  if (header.kind == wire::Kind::kGradient) {
    if (!TakesDenseGradient(owned) || !IsWithinBlock(owned, header) ||
        header.offset < arrival.elements || memory_->is_shared() || !is_inline) {
      return BadGradient(owned);
    }
    return wire::Destination{RangeOf(owned, header), memory_};
  }
  if (owned.variable->frozen() || !owned.variable->push_rows || arrival.elements > 0 ||
      header.size <= 0 || header.size > owned.max_ids()) {
    return BadGradient(owned);
  }
  return wire::Reuse(arrival.row_payload,
                     header.size * (sizeof(int64_t) + (is_inline ? RowBytesIn(header, owned) : 0)));
}

void GradientInbox::NoteArrival(int block, int64_t elements) {
  arrivals_[block].elements = elements;
  if (!std::exchange(arrivals_[block].is_changed, true)) changed_.push_back(block);
}

absl::Status GradientInbox::TakeGradient(int block, const wire::Header& header) {
  const OwnedBlock& owned = host_.blocks()[block];
  Arrival& arrival = arrivals_[block];
  if (header.kind == wire::Kind::kGradient) {
    if (header.offset != arrival.elements) return BadGradient(owned);
    NoteArrival(block, header.offset + header.size);
    return absl::OkStatus();
  }
  const int64_t* const ids = wire::ItemsOf<int64_t>(wire::BytesOf(arrival.row_payload)).data();
  arrival.rows = {ids + header.size, ids, header.size};
  const int64_t bytes = header.size * RowBytesIn(header, owned);
  if (header.encoding != wire::Encoding::kInline) {
    ASSIGN_OR_RETURN(arrival.rows.values, memory_->SharedRows(owned, header));
    shared_bytes_ += bytes;
  }
  if (header.precision != wire::Precision::kExact) {
    arrival.halves = {static_cast<const std::byte*>(arrival.rows.values),
                      static_cast<size_t>(bytes)};
    arrival.rows.values = wire::Reuse(arrival.widened, 2 * bytes).bytes.data();
  }
  NoteArrival(block, owned.block->size_elements);
  return absl::OkStatus();
}

void GradientInbox::WidenRows(int block) const {
  const Arrival& arrival = arrivals_[block];
  if (arrival.halves.empty()) return;
  Widen(*HalfTypeNamed(host_.blocks()[block].variable->transit_dtype), arrival.halves,
        arrival.widened->bytes().data());
}

absl::StatusOr<wire::Destination> GradientInbox::PlaceReady(const wire::Header& header) {
  if (header.size <= 0 || header.size > wire::kMaxReadyBlocks) return wire::Unexpected(header);
  return wire::Reuse(ready_ids_, header.size * sizeof(int64_t));
}

absl::Status GradientInbox::TakeReady() {
  std::optional<int> block;
  for (const int64_t id : wire::ItemsOf<int64_t>(wire::BytesOf(ready_ids_))) {
    block = host_.shard.arena().FindNear(id, block.value_or(0));
    if (!block) return BadInput("block ", id, " is not this pserver's");
    const OwnedBlock& owned = host_.blocks()[*block];
    if (!TakesDenseGradient(owned) || arrivals_[*block].elements != 0) return BadGradient(owned);
    if (memory_->is_shared()) shared_bytes_ += owned.bytes();
    NoteArrival(*block, owned.block->size_elements);
  }
  return absl::OkStatus();
}

absl::Status GradientInbox::TakeSkip(int block) {
  const OwnedBlock& owned = host_.blocks()[block];
  if (arrivals_[block].elements != 0 || std::exchange(arrivals_[block].has_no_gradient, true)) {
    return BadGradient(owned);
  }
  NoteArrival(block, owned.block->size_elements);
  return absl::OkStatus();
}

absl::Status GradientInbox::TakeAssign(int block) {
  const OwnedBlock& owned = host_.blocks()[block];
  if (owned.variable->frozen() || owned.variable->hashing || arrivals_[block].elements != 0 ||
      std::exchange(arrivals_[block].has_no_gradient, true)) {
    return BadGradient(owned);
  }
  assigned_.push_back(block);
  return absl::OkStatus();
}

std::optional<kernels::Source> GradientInbox::GradientOf(int block) const {
  const OwnedBlock& owned = host_.blocks()[block];
  if (owned.variable->frozen() || arrivals_[block].has_no_gradient) return std::nullopt;
  if (owned.variable->push_rows) return arrivals_[block].rows;
  if (!TakesDenseGradient(owned)) return std::nullopt;
  return kernels::Source{memory_->GradientOf(owned)};
}

absl::Status GradientInbox::Close() {
  if (contribution_.samples > 0 && purpose_ == wire::BeginStep::UPDATE && !has_scalars()) {
    return BadInput("its step lacks a scalar");
  }
  for (int block = 0; contribution_.samples > 0 && block < std::ssize(arrivals_); ++block) {
    const OwnedBlock& owned = host_.blocks()[block];
    if (arrivals_[block].elements == owned.block->size_elements) continue;
    if (!owned.variable->push_rows && !owned.variable->frozen()) {
      return BadInput("its step lacks the gradient of ", Quote(owned.block->name));
    }
    // It is only now known that a block of which no rows came gets none.
    NoteArrival(block, owned.block->size_elements);
  }
  is_closed_ = true;
  return absl::OkStatus();
}

void GradientInbox::Publish(absl::FunctionRef<void(int, int64_t)> on_arrival) {
  for (const int block : changed_) {
    const OwnedBlock& owned = host_.blocks()[block];
    Arrival& arrival = arrivals_[block];
    const int64_t before = std::exchange(contribution_.arrived_elements[block], arrival.elements);
    arrival.is_changed = false;
    contribution_.is_absent[block] = arrival.has_no_gradient;
    if (owned.variable->push_rows) contribution_.gradients[block] = arrival.rows;
    on_arrival(block, owned.variable->push_rows
                          ? arrival.rows.row_count * owned.row_bytes()
                          : (arrival.elements - before) * owned.element_bytes);
  }
  changed_.clear();
  contribution_.closed = is_closed_;
}

}  // namespace blockmap::server
