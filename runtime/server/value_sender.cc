#include "runtime/server/value_sender.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"

namespace blockmap::server {
namespace {

constexpr int64_t kMaxShortCopyBytes = int64_t{2} << 20;

}  // namespace

ValueSender::ValueSender(const Host& host, TrainerTable& trainers, StoreScheduler& scheduler)
    : host_(host), trainers_(trainers), scheduler_(scheduler) {
  for (TrainerSlot& slot : trainers.slots()) copies_.emplace_back(*this, scheduler, slot);
}

void ValueSender::SendRange(TrainerSlot& slot, int block, int64_t begin, int64_t end) const {
  const OwnedBlock& owned = host_.blocks()[block];
  if (owned.variable->pull_rows || slot.connection == nullptr || !host_.IsPrimaryOf(owned)) return;
  const std::shared_ptr<TrainerMemory>& memory = slot.inbox->memory();
  const int64_t unit = owned.element_bytes;
  if (memory->is_shared()) {
    slot.uncounted.bytes_out += (end - begin) * unit;
    return;
  }
  const bool is_copy = host_.map().mode == Mode::kAsync;
  const std::byte* values = is_copy ? memory->AnswerFor(owned) : host_.shard.values(block).data();
  wire::Header header = {.kind = wire::Kind::kValues,
                         .epoch = host_.roster.epoch,
                         .block = owned.block->id,
                         .offset = begin};
  for (; header.offset < end; header.offset += header.size) {
    header.size = std::min(end - header.offset, wire::kChunkBytes / unit);
    const wire::Bytes bytes(values + header.offset * unit, header.size * unit);
    slot.connection->Send(header, {bytes, is_copy ? memory : nullptr});
  }
}

void ValueSender::SendDone(TrainerSlot& slot) const {
  const wire::Message message;
  wire::Done& done = *message->mutable_done();
  done.set_steps(slot.steps);
  done.set_origin(origin_);
  if (!std::isnan(rate_)) done.set_rate(rate_);
  if (total_) done.set_total(*total_);
  slot.connection->Send(*message);
  ++slot.dones;
  slot.has_just_stepped = false;
  slot.free_since = host_.node.now();
  trainers_.SetPhase(slot, TrainerSlot::Phase::kIdle);
}

void ValueSender::SendWholeBlocks(TrainerSlot& slot) const {
  const bool wants_values = std::exchange(slot.wants_values, true);
  for (int block = 0; wants_values && block < std::ssize(host_.blocks()); ++block) {
    SendRange(slot, block, 0, host_.blocks()[block].block->size_elements);
  }
  SendDone(slot);
}

void ValueSender::SendAll(TrainerSlot& slot) {
  if (host_.map().mode == Mode::kSync) return SendWholeBlocks(slot);
  CopyTask& copy = copies_[slot.rank];
  if (copy.is_pending()) return;
  copy.memory = slot.inbox->memory();
  trainers_.SetPhase(slot, TrainerSlot::Phase::kCopyingValues);
  scheduler_.Submit(copy);
}

bool ValueSender::CopyTask::is_long() const {
  return sender_.host_.shard.arena().bytes > kMaxShortCopyBytes;
}

void ValueSender::CopyTask::Run() {
  const Host& host = sender_.host_;
  for (int block = 0; block < std::ssize(host.blocks()); ++block) {
    const OwnedBlock& owned = host.blocks()[block];
    if (owned.variable->pull_rows) continue;
    absl::c_copy(host.shard.values(block), memory->AnswerFor(owned));
  }
}

void ValueSender::CopyTask::OnFinish() {
  if (slot_.IsStill(std::exchange(memory, nullptr))) sender_.SendWholeBlocks(slot_);
}

}  // namespace blockmap::server
