#include "runtime/wire/message.h"

#include <algorithm>

#include "base/status.h"
#include "runtime/wire/text.h"

namespace blockmap::wire {
namespace {

std::string NameOfKind(Kind kind) {
  constexpr std::array kNames = {"control", "gradient", "offer", "values",  "row gradient",
                                 "lookup",  "rows",     "ready", "combined"};
  const size_t index = static_cast<size_t>(kind) - 1;
  return index < kNames.size() ? kNames[index] : absl::StrCat(index + 1);
}

}  // namespace

Message::Message()
    : arena_(block_.data(), block_.size()), control_(Control::default_instance().New(&arena_)) {}

bool Message::Parse(Bytes bytes) const {
  return control_->ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
}

bool IsLast(const Control& message) {
  return message.has_bye() || message.has_refuse() || message.has_abort() || message.has_status();
}

absl::Status Unexpected(const Control& message) {
  const auto* field = Control::descriptor()->FindFieldByNumber(message.body_case());
  return BadInput("a message of type ", field != nullptr ? std::string(field->name()) : "unknown",
                  " is malformed or out of turn");
}

absl::Status Unexpected(const Header& header) {
  return BadInput("a frame of kind ", NameOfKind(header.kind), " is malformed or out of turn");
}

std::string Describe(const Control& message) {
  constexpr size_t kMaxShownBytes = 400;
  return message.ShortDebugString().substr(0, kMaxShownBytes);
}

std::string Describe(const Header& header) {
  return absl::StrCat(NameOfKind(header.kind), " { block: ", header.block,
                      " offset: ", header.offset, " size: ", header.size,
                      " encoding: ", static_cast<int>(header.encoding), " epoch: ", header.epoch,
                      " request: ", header.request, " payload_bytes: ", header.payload_bytes, " }");
}

void Encode(ProcessId process, Process& out) {
  out.set_is_pserver(process.role == ProcessId::Role::kPserver);
  out.set_index(process.index);
}

ProcessId Decode(const Process& process) {
  return process.is_pserver() ? ProcessId::Pserver(process.index())
                              : ProcessId::Trainer(process.index());
}

void Encode(const absl::Status& status, Result& out) {
  out.set_code(static_cast<int>(status.code()));
  out.set_message(Shortened(status.message()));
}

absl::Status Decode(const Result& result) {
  const int last = static_cast<int>(absl::StatusCode::kUnauthenticated);
  const int code = result.code() < 0 ? last : std::min(result.code(), last);
  return {static_cast<absl::StatusCode>(code), Printable(result.message())};
}

}  // namespace blockmap::wire
