#include "runtime/server/trainer_frames.h"

#include <cmath>

#include "base/status.h"
#include "runtime/job/options.h"

namespace blockmap::server {

TrainerFrames::TrainerFrames(const Host& host, TrainerTable& trainers, StoreScheduler& scheduler,
                             StepPolicy& policy, Updater& updater, StoreRequests& requests,
                             bool keeps_checkpoints)
    : host_(host),
      trainers_(trainers),
      policy_(policy),
      updater_(updater),
      requests_(requests),
      lookups_(host, scheduler),
      takes_steps_(PserversThatTakeSteps(host.map())[host.index]),
      keeps_checkpoints_(keeps_checkpoints) {}

// A trainer has one request for each block at a time. An earlier process may have left as many.
absl::Status TrainerFrames::CheckMayRequest(const TrainerSlot& slot) const {
  if (slot.requests < 2 * (std::ssize(host_.blocks()) + 1)) return absl::OkStatus();
  return BadInput("it asks for more than the plan holds, and does not take the answers");
}

std::optional<int> TrainerFrames::FindBlock(int64_t id) {
  const std::optional<int> block = host_.shard.arena().FindNear(id, last_block_);
  last_block_ = block.value_or(0);
  return block;
}

absl::StatusOr<wire::Destination> TrainerFrames::PlaceData(int rank, const wire::Header& header) {
  if (header.epoch != host_.roster.epoch) {
    return BadInput("its frame is for epoch ", header.epoch, " of the layout, not ",
                    host_.roster.epoch);
  }
  TrainerSlot& slot = trainers_[rank];
  const bool is_idle = slot.phase == TrainerSlot::Phase::kIdle;
  const bool is_open = slot.phase == TrainerSlot::Phase::kOpen;
  const wire::Kind kind = header.kind;
  if (header.encoding > wire::Encoding::kShared) return wire::Unexpected(header);
  if (kind == wire::Kind::kReady && is_open) return slot.inbox->PlaceReady(header);
  const std::optional<int> block = FindBlock(header.block);
  if (!block) return BadInput("block ", header.block, " is not this pserver's");
  const bool may_be_narrow = (kind == wire::Kind::kRowGradient || kind == wire::Kind::kLookup) &&
                             !host_.blocks()[*block].variable->transit_dtype.empty();
  if (header.precision > (may_be_narrow ? wire::Precision::kTransit : wire::Precision::kExact)) {
    return wire::Unexpected(header);
  }
  if ((kind == wire::Kind::kGradient || kind == wire::Kind::kRowGradient) && is_open) {
    return slot.inbox->PlaceGradient(*block, header);
  }
  if (kind == wire::Kind::kOffer && is_idle) return slot.inbox->PlaceOffer(*block, header);
  if (kind != wire::Kind::kLookup || !(is_idle || is_open || slot.awaits_done()))
    return wire::Unexpected(header);
  RETURN_IF_ERROR(CheckMayRequest(slot));
  return lookups_.Place(slot, *block, header);
}

absl::Status TrainerFrames::OnData(int rank, const wire::Header& header) {
  TrainerSlot& slot = trainers_[rank];
  if (header.kind == wire::Kind::kReady) {
    updater_.NoteArrival(slot);
    return slot.inbox->TakeReady();
  }
  const int block = *FindBlock(header.block);
  if (header.kind == wire::Kind::kOffer) return absl::OkStatus();
  if (header.kind == wire::Kind::kLookup) {
    return ignores_reads() ? absl::OkStatus() : lookups_.Start(slot, block, header);
  }
  RETURN_IF_ERROR(slot.inbox->TakeGradient(block, header));
  updater_.NoteArrival(slot);
  return absl::OkStatus();
}

absl::Status TrainerFrames::OnControl(int rank, const Envelope& envelope) {
  TrainerSlot& slot = trainers_[rank];
  // Without a Finish, the others would go on as if one that has failed had finished.
  if (envelope.message.has_bye() && slot.is_finished) {
    trainers_.Leave(slot);
    return absl::OkStatus();
  }
  if (slot.phase == TrainerSlot::Phase::kOpen) return OnInStep(slot, envelope);
  if (slot.phase == TrainerSlot::Phase::kIdle) return OnBetweenSteps(slot, envelope);
  return wire::Unexpected(envelope.message);
}

absl::Status TrainerFrames::OnInStep(TrainerSlot& slot, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  if (message.has_scalar()) return slot.inbox->TakeScalar(message.scalar());
  if (message.has_end_step()) {
    slot.open_request = envelope.request;
    return OnEndStep(slot);
  }
  if (message.has_assign()) {
    const std::optional<int> block = FindBlock(message.assign().block());
    return block ? slot.inbox->TakeAssign(*block) : wire::Unexpected(message);
  }
  const std::optional<int> block = host_.shard.arena().Find(message.skip().block());
  if (!message.has_skip() || !block) return wire::Unexpected(message);
  RETURN_IF_ERROR(slot.inbox->TakeSkip(*block));
  updater_.NoteArrival(slot);
  return absl::OkStatus();
}

absl::Status TrainerFrames::OnBetweenSteps(TrainerSlot& slot, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  const bool is_read = StoreRequests::IsRead(message);
  if (is_read && ignores_reads()) return absl::OkStatus();
  if (slot.is_finished && !is_read && !message.has_mark()) return wire::Unexpected(message);
  switch (message.body_case()) {
    case wire::Control::kBeginStep:
      return OnBeginStep(slot, message);
    case wire::Control::kRefresh:
      trainers_.SetPhase(slot, TrainerSlot::Phase::kAwaitsValues);
      break;
    case wire::Control::kAskToWrite:
      slot.open_request = envelope.request;
      trainers_.SetPhase(slot, TrainerSlot::Phase::kAwaitsWrite);
      break;
    case wire::Control::kFinish:
      OnFinish(slot, envelope);
      break;
    case wire::Control::kMark:
      if (!keeps_checkpoints_) return wire::Unexpected(message);
      slot.mark = message.mark().save();
      trainers_.NoteChange(slot);
      break;
    default:
      RETURN_IF_ERROR(CheckMayRequest(slot));
      return requests_.Take(slot, envelope);
  }
  return absl::OkStatus();
}

absl::Status TrainerFrames::OnBeginStep(TrainerSlot& slot, const wire::Control& message) {
  const wire::BeginStep& begin = message.begin_step();
  const bool is_allowed =
      wire::BeginStep::Purpose_IsValid(begin.purpose()) &&
      (begin.purpose() == wire::BeginStep::UPDATE || host_.map().mode == Mode::kSync);
  if (!takes_steps_ || !is_allowed || begin.step() != slot.steps + 1 || begin.samples() < 0 ||
      begin.samples() > wire::kMaxSamples ||
      (begin.has_rate() && !(std::isfinite(begin.rate()) && host_.shard.rate_is_settable()))) {
    return wire::Unexpected(message);
  }
  slot.inbox->Open(begin);
  slot.round = begin.round();
  trainers_.SetPhase(slot, TrainerSlot::Phase::kOpen);
  host_.trace.Begin(TrackOfTrainer(slot.rank), "receive", begin.step());
  return absl::OkStatus();
}

absl::Status TrainerFrames::OnEndStep(TrainerSlot& slot) {
  RETURN_IF_ERROR(slot.inbox->Close());
  trainers_.SetPhase(slot, TrainerSlot::Phase::kClosed);
  host_.trace.End(TrackOfTrainer(slot.rank));
  slot.waited += host_.node.now() - slot.free_since;
  updater_.NoteArrival(slot);
  policy_.OnClosed(slot);
  return absl::OkStatus();
}

void TrainerFrames::OnFinish(TrainerSlot& slot, const Envelope& envelope) {
  trainers_.Finish(slot);
  if (envelope.message.finish().awaits_others()) {
    return trainers_.SetPhase(slot, TrainerSlot::Phase::kAwaitsValues);
  }
  const wire::Message message;
  message->mutable_reply();
  slot.connection->Send(*message, envelope.request);
}

}  // namespace blockmap::server
