#include "runtime/server/lookups.h"

#include "base/status.h"
#include "runtime/tensors/half.h"

namespace blockmap::server {

absl::StatusOr<wire::Destination> Lookups::Place(const TrainerSlot& slot, int block,
                                                 const wire::Header& header) {
  if (header.size < 0 || header.size > host_.blocks()[block].max_ids()) {
    return wire::Unexpected(header);
  }
  return wire::Reuse(arriving_ids_[slot.rank], header.size * sizeof(int64_t));
}

absl::Status Lookups::Start(TrainerSlot& slot, int block, const wire::Header& header) {
  const std::shared_ptr<TrainerMemory>& memory = slot.inbox->memory();
  std::byte* out = nullptr;
  if (header.encoding != wire::Encoding::kInline) {
    ASSIGN_OR_RETURN(out, memory->SharedRows(host_.blocks()[block], header));
  }
  if (free_.empty()) free_.push_back(&all_.emplace_back(*this));
  Lookup& lookup = *free_.back();
  free_.pop_back();
  lookup.slot = &slot;
  lookup.memory = memory;
  lookup.block = block;
  lookup.request = header;
  lookup.ids.swap(arriving_ids_[slot.rank]);
  lookup.out = out;
  // A trainer that has finished reads rows only to export them.
  lookup.is_profiled = host_.profile != nullptr && !slot.is_finished;
  ++slot.requests;
  ++unanswered_[slot.rank];
  slot.awaits_done() ? held_.push_back(&lookup) : scheduler_.Submit(lookup);
  return absl::OkStatus();
}

void Lookups::StartHeld() {
  std::erase_if(held_, [&](Lookup* lookup) {
    if (lookup->slot->awaits_done() && lookup->slot->IsStill(lookup->memory)) return false;
    scheduler_.Submit(*lookup);
    return true;
  });
}

// No earlier, since the acknowledgement that frees the last answer's buffer follows the request.
void Lookups::Lookup::OnStart() {
  if (out == nullptr) out = wire::Reuse(rows_, answer_bytes()).bytes.data();
}

void Lookups::Lookup::Run() {
  const Host& host = owner_.host_;
  const std::span<const int64_t> rows = wire::ItemsOf<int64_t>(wire::BytesOf(ids));
  fault_ = CheckRows(rows, host.blocks()[block]);
  if (!fault_.ok()) return;
  if (is_profiled) host.profile->Count(block, rows);
  const OwnedBlock& owned = host.blocks()[block];
  if (request.precision == wire::Precision::kExact) {
    host.shard.GatherRows(block, rows, out);
  } else {
    const std::span<std::byte> exact = exact_rows_.Resize(rows.size() * owned.row_bytes());
    host.shard.GatherRows(block, rows, exact.data());
    Narrow(*HalfTypeNamed(owned.variable->transit_dtype), exact, out);
  }
  device_status_ = host.shard.CheckDevice();
}

void Lookups::Lookup::OnFinish() {
  owner_.free_.push_back(this);
  --slot->requests;
  const bool is_awaited = slot->IsStill(std::exchange(memory, nullptr));
  const bool is_last = --owner_.unanswered_[slot->rank] == 0;
  if (!fault_.ok()) return owner_.host_.Blame(slot->rank, fault_);
  if (!device_status_.ok()) return owner_.host_.Fail(device_status_);
  if (!is_awaited) {
    if (is_last && slot->connection != nullptr) slot->connection->Flush();
    return;
  }
  wire::Header answer = request;
  answer.kind = wire::Kind::kRows;
  const bool is_inline = request.encoding == wire::Encoding::kInline;
  if (!is_inline) slot->uncounted.bytes_out += answer_bytes();
  slot->connection->Queue(answer, is_inline ? wire::PayloadOf(rows_) : wire::Payload());
  if (is_last || (is_inline && answer_bytes() >= kMinFlushedBytes)) slot->connection->Flush();
}

}  // namespace blockmap::server
