#include "runtime/client/checkpoints.h"

#include <algorithm>
#include <memory>

#include "base/status.h"
#include "runtime/wire/text.h"

namespace blockmap::client {

namespace {

wire::Payload PayloadOf(const StatePacker::Packed& bytes) { return {wire::BytesOf(*bytes), bytes}; }

wire::Payload PayloadOf(const TensorFile& file) {
  return {file.bytes(), std::make_shared<TensorFile>(file)};
}

}  // namespace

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

void Checkpoints::SendState(wire::Payload bytes, bool is_frozen, int64_t position) const {
  if (bytes.bytes.empty()) return;
  const wire::Message message;
  message->mutable_state()->set_is_frozen(is_frozen);
  message->mutable_state()->set_position(position);
  links_.Deposit(*message, std::move(bytes));
}

absl::Status Checkpoints::GiveState(PackedState packed) {
  RETURN_IF_ERROR(steps_.CheckBetweenSteps("GiveState"));
  if (steps_.is_finished()) return BadInput("a trainer gives its state before Finish");
  if (!facts_.keeps_checkpoints) return absl::OkStatus();
  if (packed.frozen) SendState(PayloadOf(sent_frozen_ = std::move(packed.frozen)), true, 0);
  SendState(PayloadOf(sent_own_ = std::move(packed.own)), false, sent_position_ = packed.position);
  if (!packed.is_final) return absl::OkStatus();
  postponed_ = 0;
  AnswerSave();
  return absl::OkStatus();
}

absl::Status Checkpoints::Postpone() {
  RETURN_IF_ERROR(steps_.CheckBetweenStepsAndUnfinished("PostponeCheckpoint"));
  has_answered_ = true;
  if (!is_mark_due()) return absl::OkStatus();
  last_postponed_ = postponed_ = announced_;
  SendPostponement();
  return absl::OkStatus();
}

void Checkpoints::SendPostponement() const {
  const wire::Message message;
  message->mutable_postpone_save()->set_save(last_postponed_);
  links_.Send(links_.coordinator(), *message);
}

void Checkpoints::OnBeginStep() {
  AnswerSave();
  postponed_ = 0;
  may_write_ = false;
}

void Checkpoints::AnswerSave() {
  // The coordinator puts off every save until it has these, even if there are none.
  if (facts_.keeps_checkpoints && rank_ == 0 && !sent_frozen_ && restored_frozen_.bytes().empty()) {
    SendState(PayloadOf(sent_frozen_ = packer_.Pack({}, true).value()), true, 0);
  }
  has_answered_ = true;
  MarkIfDue();
}

void Checkpoints::MarkIfDue() {
  if (!is_mark_due()) return;
  may_write_ = false;
  mark_ = announced_;
  SendMark();
}

void Checkpoints::SendMark() const {
  const wire::Message message;
  message->mutable_mark()->set_save(mark_);
  links_.ForEachPresent([&](int pserver) { links_.Send(pserver, *message); });
}

absl::Status Checkpoints::AskForSave(bool and_stop) {
  if (!facts_.keeps_checkpoints) return BadInput("the pservers have no --checkpoints to save to");
  wish_ = and_stop || wish_.value_or(false);
  SendWish();
  return absl::OkStatus();
}

void Checkpoints::SendWish() const {
  const wire::Message message;
  message->mutable_ask_save()->set_and_stop(*wish_);
  links_.Send(links_.coordinator(), *message);
}

absl::Status Checkpoints::AwaitSave() {
  RETURN_IF_ERROR(steps_.CheckBetweenStepsAndUnfinished("AwaitCheckpoint"));
  if (facts_.keeps_checkpoints) SendAwait();
  return absl::OkStatus();
}

void Checkpoints::SendAwait() {
  const wire::Message message;
  message->mutable_await_save();
  const int coordinator = links_.coordinator();
  links_.Send(coordinator, *message, requests_.Add({coordinator, Requests::Answer::kSaveResult}));
}

void Checkpoints::OnNotice(int64_t save, int64_t steps) {
  if (save <= announced_) return;
  announced_ = save;
  announced_after_ = steps;
  if (wish_ == false && links_.is_open()) wish_.reset();
}

void Checkpoints::OnSaveResult(const wire::SaveResult& result) {
  failure_ = wire::Printable(result.failure());
  last_result_ = result;
  last_result_.set_save(mark_);
  OnNotice(result.save(), steps_.step());
}

absl::Status Checkpoints::AskToWrite() {
  RETURN_IF_ERROR(steps_.CheckBetweenStepsAndUnfinished("Write"));
  written_after_mark_ = mark_;
  if (!std::exchange(may_write_, true)) SendAskToWrite();
  return absl::OkStatus();
}

void Checkpoints::SendAskToWrite() {
  const wire::Message message;
  message->mutable_ask_to_write();
  links_.ForEachPresent([&](int pserver) {
    links_.Send(pserver, *message, requests_.Add({pserver, Requests::Answer::kLeaveToWrite}));
  });
}

void Checkpoints::HandOver(wire::Handover& handover) const {
  if (!facts_.keeps_checkpoints) return;
  if (rank_ == 0) {
    SendState(sent_frozen_ ? PayloadOf(sent_frozen_) : PayloadOf(restored_frozen_), true, 0);
  }
  if (sent_own_) {
    SendState(PayloadOf(sent_own_), false, sent_position_);
  } else {
    SendState(PayloadOf(restored_own_), false, restored_.position);
  }
  handover.set_announced_save(announced_);
  handover.set_announced_after(announced_after_);
  handover.set_has_left_save(std::max(last_postponed_, written_after_mark_) == announced_);
  *handover.mutable_last_result() = last_result_;
}

void Checkpoints::Resend(bool awaits_leave_to_write, bool awaits_result) {
  if (last_postponed_ > mark_ && !steps_.is_finished()) SendPostponement();
  if (mark_ > 0) SendMark();
  if (wish_) SendWish();
  if (awaits_leave_to_write) SendAskToWrite();
  if (awaits_result) SendAwait();
}

void Checkpoints::ForgetRestoredState() {
  restored_own_ = restored_frozen_ = {};
  restored_ = {};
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
