#include "runtime/client/broadcasts.h"

#include "base/status.h"

namespace blockmap::client {

absl::Status Broadcasts::Send(const StatePacker::Packed& tensors, BroadcastTime time) {
  RETURN_IF_ERROR(steps_.CheckBetweenStepsAndUnfinished("Broadcast"));
  if (map_.mode != Mode::kSync) return BadInput("only sync trainers can broadcast");
  const wire::Message message;
  wire::Broadcast& broadcast = *message->mutable_broadcast();
  broadcast.set_step(steps_.step() + (time == BroadcastTime::kNextAllReduce ? 0 : 1));
  broadcast.set_is_for_finished(time == BroadcastTime::kNextStepOrEnd);
  broadcast.set_sender(rank_);
  broadcast.mutable_after()->set_steps(steps_.step());
  broadcast.mutable_after()->set_reductions(reductions_.count());
  for (const connection::RecentBroadcasts::Kept& earlier : sent_.all()) {
    if (connection::PlaceOf(earlier.broadcast) == connection::PlaceOf(broadcast)) {
      broadcast.set_serial(broadcast.serial() + 1);
    }
  }
  sent_.Add(broadcast, {wire::BytesOf(*tensors), tensors});
  links_.Deposit(*message, sent_.all().back().tensors);
  return absl::OkStatus();
}

void Broadcasts::Resend() const {
  const wire::Message message;
  for (const connection::RecentBroadcasts::Kept& each : sent_.all()) {
    *message->mutable_broadcast() = each.broadcast;
    links_.Deposit(*message, each.tensors);
  }
}

void Broadcasts::ForgetPast(const wire::ResumePoint& point) {
  const int64_t ended = steps_.step() - (point.is_in_step() ? 1 : 0);
  std::erase_if(received_, [&](const Received& each) {
    const wire::ResumePoint& sent = each.broadcast.after();
    return each.broadcast.step() > sent.steps() ? each.broadcast.step() <= ended
                                                : sent.reductions() < reductions_.count();
  });
}

absl::Status Broadcasts::OnBroadcast(const Envelope& envelope) {
  const wire::Broadcast& broadcast = envelope.message.broadcast();
  const auto [last, is_first] = last_received_.try_emplace(broadcast.sender(), broadcast);
  if (!is_first && connection::PlaceOf(broadcast) <= connection::PlaceOf(last->second)) {
    return absl::OkStatus();
  }
  last->second = broadcast;
  ASSIGN_OR_RETURN(TensorFile tensors,
                   TensorFile::FromMemory(wire::BytesOf(envelope.attachment), envelope.attachment));
  received_.push_back({broadcast, std::move(tensors)});
  return absl::OkStatus();
}

std::vector<TensorFile> Broadcasts::TakeDue() {
  std::vector<TensorFile> due;
  std::vector<Received> later;
  for (Received& each : received_) {
    if (each.broadcast.step() <= steps_.step() || steps_.is_finished()) {
      due.push_back(std::move(each.tensors));
    } else {
      later.push_back(std::move(each));
    }
  }
  received_ = std::move(later);
  return due;
}

}  // namespace blockmap::client
