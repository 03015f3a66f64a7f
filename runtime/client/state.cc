// A trainer's part in checkpoints. Its state travels as safetensors, to and from pserver 0.
#include <algorithm>
#include <cstring>

#include "base/status.h"
#include "base/text.h"
#include "runtime/client/client_machine.h"

namespace blockmap::client {
namespace {

using protocol::Kind;

constexpr size_t kMaxNotesBytes = size_t{64} << 10;

}  // namespace

absl::StatusOr<std::string> ClientMachine::Pack(const TrainerState& state, bool frozen) const {
  if (!IsUtf8(state.notes) || state.notes.size() > kMaxNotesBytes) {
    return BadInput("a state's notes must be UTF-8, of at most ", BytesText(kMaxNotesBytes));
  }
  std::map<std::string, StoredTensor> tensors;
  for (const auto& [name, tensor] : state.tensors) {
    const auto known = persistables_.find(name);
    if (frozen != (known != persistables_.end() &&
                   map_.persistables[known->second].kind == PersistableClass::kFrozen)) {
      continue;
    }
    const std::optional<DataType> dtype = DataTypeNamed(tensor.dtype);
    const std::optional<int64_t> elements = ElementCount(tensor.shape);
    if (!dtype || !elements || *elements * DataTypeBytes(*dtype) != std::ssize(tensor.bytes)) {
      return BadInput(Quote(name), " has ", tensor.bytes.size(), " bytes, so it is not ",
                      QuoteIfOdd(tensor.dtype), " ", ShapeText(tensor.shape));
    }
    tensors[name] = {*dtype, tensor.shape, tensor.bytes};
  }
  ASSIGN_OR_RETURN(std::string packed, TensorFileBytes(tensors, frozen ? "" : state.notes));
  int64_t header_bytes = 0;
  std::memcpy(&header_bytes, packed.data(), sizeof header_bytes);
  if (std::ssize(packed) <= limits_.bytes && header_bytes <= limits_.header_bytes) return packed;
  return BadInput("the state has ", BytesText(std::ssize(packed)), " in ",
                  Counted(std::ssize(tensors), "tensor"),
                  "; beside the plan's persistables it may have 64 MiB, in about 1,000");
}

absl::StatusOr<ClientMachine::PackedState> ClientMachine::PackState(
    const TrainerState& state) const {
  PackedState packed = {.position = state.position};
  if (state.position < 0 || state.position > protocol::kMaxSamples) {
    return BadInput("a position is 0 to ", protocol::kMaxSamples, ", not ", state.position);
  }
  if (!keeps_checkpoints_) return packed;
  ASSIGN_OR_RETURN(packed.own, Pack(state, false));
  if (rank_ != 0) return packed;
  ASSIGN_OR_RETURN(packed.frozen, Pack(state, true));
  // They travel again only if the script has written to one. A caller may also leave them out.
  const protocol::Bytes given = protocol::BytesOf(packed.frozen);
  const protocol::Bytes last =
      sent_frozen_.empty() ? restored_frozen_.bytes() : protocol::BytesOf(sent_frozen_);
  if (given.size() < last.size() || std::ranges::equal(given, last)) packed.frozen.clear();
  return packed;
}

absl::Status ClientMachine::GiveState(PackedState packed) {
  RETURN_IF_ERROR(CheckBetweenSteps("GiveState"));
  if (finished_) return BadInput("a trainer gives its state before Finish");
  if (!keeps_checkpoints_) return absl::OkStatus();
  protocol::Outbox& outbox = To(*pservers_[0].peer);
  if (!packed.frozen.empty()) {
    sent_frozen_ = std::move(packed.frozen);
    outbox.Add({.kind = Kind::kState, .index = protocol::kFrozenState},
               protocol::BytesOf(sent_frozen_));
  }
  outbox.Add({.kind = Kind::kState, .index = protocol::kOwnState, .offset = packed.position},
             protocol::BytesOf(packed.own));
  if (!packed.is_final) return absl::OkStatus();
  postponed_save_ = 0;
  MarkIfDue();
  return absl::OkStatus();
}

absl::Status ClientMachine::PostponeCheckpoint() {
  RETURN_IF_ERROR(CheckBetweenSteps("PostponeCheckpoint"));
  if (finished_) return BadInput("PostponeCheckpoint comes before Finish");
  has_given_state_ = true;
  if (!is_mark_due()) return absl::OkStatus();
  postponed_save_ = announced_save_;
  To(*pservers_[0].peer).Add({.kind = Kind::kPostpone, .size = postponed_save_});
  return absl::OkStatus();
}

void ClientMachine::MarkIfDue() {
  // Pserver 0 puts off every save until it has these, even if there are none.
  if (owes_frozen()) {
    sent_frozen_ = Pack({}, true).value();
    To(*pservers_[0].peer)
        .Add({.kind = Kind::kState, .index = protocol::kFrozenState},
             protocol::BytesOf(sent_frozen_));
  }
  has_given_state_ = true;
  if (is_mark_due()) SendMark();
}

void ClientMachine::SendMark() {
  mark_ = announced_save_;
  may_write_ = false;
  for (const Pserver& pserver : pservers_) {
    To(*pserver.peer).Add({.kind = Kind::kMark, .size = mark_});
  }
}

absl::Status ClientMachine::AskForCheckpoint(bool and_stop) {
  if (!keeps_checkpoints_) return BadInput("the pservers have no --checkpoints to save to");
  To(*pservers_[0].peer).Add({.kind = Kind::kAskSave, .size = and_stop ? 1 : 0});
  return absl::OkStatus();
}

absl::Status ClientMachine::OnState(const Header& header) {
  TensorFile& file = header.index == protocol::kFrozenState ? restored_frozen_ : restored_own_;
  if (!file.bytes().empty()) return Unexpected(header);
  ASSIGN_OR_RETURN(file, TensorFile::FromBytes(std::exchange(arriving_state_, {})));
  for (const auto& [name, tensor] : file.tensors()) {
    restored_.tensors[name] = {DataTypeName(tensor.dtype), tensor.shape, tensor.bytes};
  }
  if (header.index == protocol::kFrozenState) return absl::OkStatus();
  restored_.notes = file.notes();
  restored_.position = header.offset;
  return absl::OkStatus();
}

}  // namespace blockmap::client
