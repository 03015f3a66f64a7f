// What a trainer does between steps: read, write and fetch values, and meet the others.
#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "plan/program/program.h"
#include "runtime/client/client_machine.h"
#include "runtime/memory/arenas.h"

namespace blockmap::client {

using protocol::Kind;

absl::StatusOr<ClientMachine::Reading> ClientMachine::FindRange(const std::string& persistable,
                                                                int64_t offset_elements,
                                                                int64_t bytes) const {
  const auto found = persistables_.find(persistable);
  if (found == persistables_.end()) return BadInput("the map has no ", Quote(persistable));
  const Persistable& wanted = map_.persistables[found->second];
  const std::string& follows =
      wanted.kind == PersistableClass::kState ? wanted.parameter : wanted.name;
  const auto variable = std::ranges::find(map_.variables, follows, &Variable::name);
  const bool is_cut = variable != map_.variables.end();
  if (is_cut && variable->hashing) {
    return BadInput(
        Quote(follows),
        " is a hashed table, so it has keys and no ranges; an export --with-state has its "
        "optimizer's state");
  }
  const std::optional<DataType> dtype = DataTypeNamed(wanted.dtype);
  if (!dtype || (!is_cut && wanted.pserver < 0)) {
    return BadInput("no pserver holds ", Quote(persistable));
  }
  const int64_t unit = DataTypeBytes(*dtype);
  const int64_t elements = ElementCount(wanted.shape).value_or(0);
  if (offset_elements < 0 || bytes % unit != 0 || bytes / unit > elements - offset_elements) {
    return BadInput(Quote(persistable), " has ", Counted(elements, "element"), " of ", wanted.dtype,
                    ", so ", bytes, " bytes from element ", offset_elements,
                    " are not a range of it");
  }
  return Reading{found->second, is_cut ? &*variable : nullptr, unit, offset_elements, {},
                 wanted.pserver};
}

void ClientMachine::PlaceNextPiece(Reading& range, int64_t bytes) {
  range.asked_bytes = std::min(bytes, protocol::kMaxRangeBytes);
  if (bytes == 0 || range.variable == nullptr) return;
  const Block& block = range.variable->blocks[BlockIndexAt(*range.variable, range.offset_elements)];
  const int64_t left = block.offset_elements + block.size_elements - range.offset_elements;
  range.asked_bytes = std::min(range.asked_bytes, left * range.element_bytes);
  range.pserver = block.pserver;
}

absl::Status ClientMachine::Read(const std::string& persistable, int64_t offset_elements,
                                 std::span<std::byte> values) {
  RETURN_IF_ERROR(CheckBetweenSteps("Read"));
  ASSIGN_OR_RETURN(reading_, FindRange(persistable, offset_elements, std::ssize(values)));
  reading_.rest = values;
  AskNextRange();
  return absl::OkStatus();
}

// One at a time, so that a pserver never queues a copy of a whole table.
void ClientMachine::AskNextRange() {
  PlaceNextPiece(reading_, std::ssize(reading_.rest));
  if (reading_.rest.empty()) return;
  Pserver& owner = pservers_[reading_.pserver];
  To(*owner.peer)
      .Add({.kind = Kind::kAskRange,
            .index = reading_.persistable,
            .offset = reading_.offset_elements,
            .size = reading_.asked_bytes / reading_.element_bytes});
  ++owner.owed_answers;
  Await();
}

absl::Status ClientMachine::AskForDone(absl::string_view call, protocol::Request request) {
  RETURN_IF_ERROR(CheckBetweenSteps(call));
  if (finished_) return BadInput(call, " comes before Finish");
  if (request == protocol::kLeaveToWrite && std::exchange(may_write_, true))
    return absl::OkStatus();
  ForgetOffers();
  for (Pserver& pserver : pservers_) {
    To(*pserver.peer).Add({.kind = Kind::kAskValues, .size = request});
    pserver.owes_done = true;
    ++owed_dones_;
    Await();
  }
  return absl::OkStatus();
}

absl::Status ClientMachine::Refresh() { return AskForDone("Refresh", protocol::kFreshValues); }

absl::Status ClientMachine::AskLeaveToWrite() {
  return AskForDone("Write", protocol::kLeaveToWrite);
}

absl::Status ClientMachine::AwaitCheckpoint() {
  return AskForDone("AwaitCheckpoint", protocol::kWrittenCheckpoint);
}

absl::Status ClientMachine::WriteSome(const std::string& persistable, int64_t& offset_elements,
                                      protocol::Bytes& values) {
  ASSIGN_OR_RETURN(Reading range, FindRange(persistable, offset_elements, std::ssize(values)));
  PlaceNextPiece(range, std::ssize(values));
  const Header header = {.kind = Kind::kAssign,
                         .index = range.persistable,
                         .step = range.variable == nullptr ? 1 : 0,
                         .offset = offset_elements,
                         .size = range.asked_bytes / range.element_bytes};
  for (int index = 0; index < std::ssize(pservers_); ++index) {
    if (range.variable != nullptr && index != range.pserver) continue;
    To(*pservers_[index].peer).Add(header, values.first(range.asked_bytes));
    ++pservers_[index].owed_answers;
    ++pservers_[index].owed_receipts;
    Await();
  }
  offset_elements += header.size;
  values = values.subspan(range.asked_bytes);
  return absl::OkStatus();
}

absl::Status ClientMachine::AllReduce(const std::string& purpose, Reduction reduction,
                                      std::span<double> values) {
  RETURN_IF_ERROR(CheckBetweenSteps("AllReduce"));
  if (finished_) return BadInput("AllReduce comes before Finish");
  if (std::ssize(values) > protocol::kMaxReducedValues) {
    return BadInput("trainers can combine up to ", protocol::kMaxReducedValues,
                    " values at a time, not ", values.size());
  }
  std::string payload(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  payload.append(purpose, 0, protocol::kMaxPurposeBytes);
  To(*pservers_[0].peer)
      .Add({.kind = Kind::kReduce,
            .index = static_cast<int32_t>(reduction),
            .size = std::ssize(values)},
           protocol::BytesOf(payload));
  reducing_ = values;
  ++pservers_[0].owed_answers;
  Await();
  return absl::OkStatus();
}

void ClientMachine::OnReduced(const Header& header) {
  reducing_.reset();
  has_reduced_ = header.index == protocol::kReducedAll;
  announced_save_ = std::max(announced_save_, header.size);
}

}  // namespace blockmap::client
