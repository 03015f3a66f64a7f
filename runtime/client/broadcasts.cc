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
  links_.To(0).Send(*message, 0, {wire::BytesOf(*tensors), tensors});
  return absl::OkStatus();
}

absl::Status Broadcasts::OnBroadcast(const Envelope& envelope) {
  ASSIGN_OR_RETURN(TensorFile tensors,
                   TensorFile::FromMemory(wire::BytesOf(envelope.attachment), envelope.attachment));
  received_.push_back({envelope.message.broadcast().step(), std::move(tensors)});
  return absl::OkStatus();
}

std::vector<TensorFile> Broadcasts::TakeDue() {
  std::vector<TensorFile> due;
  std::vector<Received> later;
  for (Received& each : received_) {
    if (each.step <= steps_.step() || steps_.is_finished()) {
      due.push_back(std::move(each.tensors));
    } else {
      later.push_back(std::move(each));
    }
  }
  received_ = std::move(later);
  return due;
}

}  // namespace blockmap::client
