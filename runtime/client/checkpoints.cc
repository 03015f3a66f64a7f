#include "runtime/client/checkpoints.h"

#include <algorithm>

#include "base/status.h"
#include "runtime/wire/text.h"

namespace blockmap::client {

absl::StatusOr<Checkpoints::PackedState> Checkpoints::Pack(const TrainerState& state) const {
  PackedState packed = {.position = state.position};
  if (state.position < 0 || state.position > wire::kMaxSamples) {
    return BadInput("a position is 0 to ", wire::kMaxSamples, ", not ", state.position);
  }
  if (!facts_.keeps_checkpoints) return packed;
  ASSIGN_OR_RETURN(packed.own, packer_.Pack(state, false));
  if (rank_ != 0) return packed;
  ASSIGN_OR_RETURN(packed.frozen, packer_.Pack(state, true));
  // They travel again only if the script has written to one. A caller may also leave them out.
  const wire::Bytes given = wire::BytesOf(*packed.frozen);
  const wire::Bytes last = sent_frozen_ ? wire::BytesOf(*sent_frozen_) : restored_frozen_.bytes();
  if (given.size() < last.size() || std::ranges::equal(given, last)) packed.frozen.reset();
  return packed;
}

bool Checkpoints::wants_state() const {
  return facts_.keeps_checkpoints && !steps_.is_finished() && (!has_answered_ || is_mark_due());
}

void Checkpoints::SendState(const StatePacker::Packed& bytes, bool is_frozen, int64_t position) {
  const wire::Message message;
  message->mutable_state()->set_is_frozen(is_frozen);
  message->mutable_state()->set_position(position);
  links_.To(0).Send(*message, 0, {wire::BytesOf(*bytes), bytes});
}

absl::Status Checkpoints::GiveState(PackedState packed) {
  RETURN_IF_ERROR(steps_.CheckBetweenSteps("GiveState"));
  if (steps_.is_finished()) return BadInput("a trainer gives its state before Finish");
  if (!facts_.keeps_checkpoints) return absl::OkStatus();
  if (packed.frozen) SendState(sent_frozen_ = std::move(packed.frozen), true, 0);
  SendState(packed.own, false, packed.position);
  if (!packed.is_final) return absl::OkStatus();
  postponed_ = 0;
  AnswerSave();
  return absl::OkStatus();
}

absl::Status Checkpoints::Postpone() {
  RETURN_IF_ERROR(steps_.CheckBetweenStepsAndUnfinished("PostponeCheckpoint"));
  has_answered_ = true;
  if (!is_mark_due()) return absl::OkStatus();
  const wire::Message message;
  message->mutable_postpone_save()->set_save(postponed_ = announced_);
  links_.To(0).Send(*message);
  return absl::OkStatus();
}

void Checkpoints::OnBeginStep() {
  AnswerSave();
  postponed_ = 0;
  may_write_ = false;
}

void Checkpoints::AnswerSave() {
  // The coordinator puts off every save until it has these, even if there are none.
  if (facts_.keeps_checkpoints && rank_ == 0 && !sent_frozen_ && restored_frozen_.bytes().empty()) {
    SendState(sent_frozen_ = packer_.Pack({}, true).value(), true, 0);
  }
  has_answered_ = true;
  MarkIfDue();
}

void Checkpoints::MarkIfDue() {
  if (!is_mark_due()) return;
  may_write_ = false;
  const wire::Message message;
  message->mutable_mark()->set_save(mark_ = announced_);
  for (int pserver = 0; pserver < links_.size(); ++pserver) links_.To(pserver).Send(*message);
}

absl::Status Checkpoints::AskForSave(bool and_stop) {
  if (!facts_.keeps_checkpoints) return BadInput("the pservers have no --checkpoints to save to");
  const wire::Message message;
  message->mutable_ask_save()->set_and_stop(and_stop);
  links_.To(0).Send(*message);
  return absl::OkStatus();
}

absl::Status Checkpoints::AwaitSave() {
  RETURN_IF_ERROR(steps_.CheckBetweenStepsAndUnfinished("AwaitCheckpoint"));
  if (!facts_.keeps_checkpoints) return absl::OkStatus();
  const wire::Message message;
  message->mutable_await_save();
  links_.To(0).Send(*message, requests_.Add({0, Requests::Answer::kSaveResult}));
  return absl::OkStatus();
}

void Checkpoints::OnSaveResult(const wire::SaveResult& result) {
  failure_ = wire::Printable(result.failure());
  OnNotice(result.save());
}

absl::Status Checkpoints::AskToWrite() {
  RETURN_IF_ERROR(steps_.CheckBetweenStepsAndUnfinished("Write"));
  if (std::exchange(may_write_, true)) return absl::OkStatus();
  const wire::Message message;
  message->mutable_ask_to_write();
  for (int pserver = 0; pserver < links_.size(); ++pserver) {
    links_.To(pserver).Send(*message, requests_.Add({pserver}));
  }
  return absl::OkStatus();
}

absl::Status Checkpoints::OnRestoredState(const Envelope& envelope) {
  const wire::TrainerState& given = envelope.message.state();
  TensorFile& file = given.is_frozen() ? restored_frozen_ : restored_own_;
  if (!file.bytes().empty()) return wire::Unexpected(envelope.message);
  ASSIGN_OR_RETURN(file,
                   TensorFile::FromMemory(wire::BytesOf(envelope.attachment), envelope.attachment));
  for (const auto& [name, tensor] : file.tensors()) {
    restored_.tensors[name] = {DataTypeName(tensor.dtype), tensor.shape, tensor.bytes};
  }
  if (given.is_frozen()) return absl::OkStatus();
  restored_.notes = file.notes();
  restored_.position = given.position();
  return absl::OkStatus();
}

}  // namespace blockmap::client
