// What trainers do between steps: fetch or write values, and meet in an AllReduce.
#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "base/text.h"
#include "runtime/server/pserver_machine.h"
#include "runtime/store/written_values.h"

namespace blockmap::server {

using protocol::Bytes;
using protocol::Kind;

namespace {

// A NaN stays, whichever trainer has it.
double Combine(Reduction reduction, double x, double y) {
  if (reduction == Reduction::kSum || std::isnan(x) || std::isnan(y)) return x + y;
  return reduction == Reduction::kMin ? std::min(x, y) : std::max(x, y);
}

bool IsTheSameCall(const Seat::Meeting& a, const Seat::Meeting& b) {
  return a.purpose == b.purpose && a.reduction == b.reduction && a.values.size() == b.values.size();
}

std::string CallOf(const Seat& seat) {
  constexpr std::array kNames = {"sum", "min", "max"};
  const Seat::Meeting& meeting = *seat.meeting;
  std::string text = absl::StrCat("trainer ", seat.contribution().rank, " is in ", meeting.purpose);
  if (meeting.values.empty()) return text;
  return absl::StrCat(text, ", for the ", kNames.at(static_cast<int>(meeting.reduction)), " of ",
                      Counted(std::ssize(meeting.values), "value"));
}

}  // namespace

ValueOrigin PserverMachine::OriginOfValues() const {
  if (steps_ > 0 || start_.kind != Origin::kStartupProgram) return ValueOrigin::kTraining;
  return has_init_file_ ? ValueOrigin::kInitFile : ValueOrigin::kStartupProgram;
}

absl::Status PserverMachine::OnInterludeRecord(Seat& seat, const Header& header, Bytes payload) {
  may_advance_ = true;
  if (header.kind == Kind::kAssign) return Assign(seat, header, payload);
  if (header.kind == Kind::kAssignKeys) return AssignKeys(seat, header, payload);
  if (header.kind == Kind::kRetainKeys) return RetainKeys(seat, header, payload);
  if (header.kind == Kind::kReduce) return JoinMeeting(seat, header, payload);
  seat.wish = Seat::Wish::kValues;
  if (header.size == protocol::kLeaveToWrite) seat.wish = Seat::Wish::kLeaveToWrite;
  if (header.size == protocol::kWrittenCheckpoint) seat.wish = Seat::Wish::kWrittenCheckpoint;
  seat.state = Seat::State::kDue;
  return absl::OkStatus();
}

absl::Status PserverMachine::Assign(Seat& seat, const Header& header, Bytes payload) {
  if (saves_.is_paused) return Unexpected(header);
  const absl::StatusOr<std::span<std::byte>> range =
      shard_.Range(header.index, header.offset, header.size);
  // The map does not say which pservers hold replicated state, so all are sent it.
  if (range.ok() || header.step == 0) {
    RETURN_IF_ERROR(range.status());
    if (range->size() != payload.size()) return Unexpected(header);
    const Persistable& written = map_.persistables[header.index];
    if (const absl::Status status = update::CheckHasNoNan(written.name, written.dtype, payload);
        !status.ok()) {
      FailByItself(status);
      return absl::OkStatus();
    }
    shard_.Write(*range, payload.data());
  }
  To(*seat.peer).Add({Kind::kAssigned});
  FailIfDeviceHas();
  return absl::OkStatus();
}

absl::Status PserverMachine::JoinMeeting(Seat& seat, const Header& header, Bytes payload) const {
  const std::span<const double> items = protocol::ItemsOf<double>(payload);
  if (index_ != 0 || header.size < 0 || header.size > std::ssize(items) || header.index < 0 ||
      header.index > static_cast<int>(Reduction::kMax)) {
    return Unexpected(header);
  }
  seat.meeting = {protocol::TextOf(payload.subspan(header.size * sizeof(double))),
                  static_cast<Reduction>(header.index),
                  {items.begin(), items.begin() + header.size}};
  return absl::OkStatus();
}

void PserverMachine::SettleMeeting() {
  const auto is_in = [](const Seat& seat) { return seat.meeting.has_value(); };
  const auto first = std::ranges::find_if(seats_, is_in);
  if (first == seats_.end()) return;
  const auto is_missing = [&](const Seat& seat) {
    return !is_in(seat) && !seat.finished && !seat.away_since;
  };
  if (std::ranges::none_of(seats_, is_missing)) return EndMeeting(*first);
  UnblockMeeting();
  const bool is_sync = map_.mode == Mode::kSync;
  const auto is_blocked = [&](const Seat& seat) {
    return is_sync ? seat.is_stepping() : seat.state == Seat::State::kDue && !seat.finished;
  };
  if (std::ranges::none_of(seats_, is_blocked)) return;
  const int64_t slowest = SlowestSteps();
  for (Seat& seat : seats_) {
    if (!is_in(seat) || (!is_sync && seat.steps > slowest)) continue;
    seat.meeting.reset();
    To(*seat.peer).Add({.kind = Kind::kReduced, .index = protocol::kOthersAreStepping});
  }
}

void PserverMachine::EndMeeting(const Seat& first) {
  std::vector<double> result = first.meeting->values;
  for (const Seat& seat : seats_) {
    if (!seat.meeting || &seat == &first) continue;
    if (!IsTheSameCall(*seat.meeting, *first.meeting)) {
      return Fail(absl::AbortedError(absl::StrCat(
          CallOf(first), ", but ", CallOf(seat), "; all must make these calls in the same order")));
    }
    for (size_t i = 0; i < result.size(); ++i) {
      result[i] = Combine(seat.meeting->reduction, result[i], seat.meeting->values[i]);
    }
  }
  if (store_ != nullptr && !AnnounceAtMeeting()) return;
  for (Seat& seat : seats_) {
    if (!seat.meeting) continue;
    seat.meeting.reset();
    To(*seat.peer)
        .Add({.kind = Kind::kReduced, .index = protocol::kReducedAll, .size = SaveToTell(seat)},
             std::as_bytes(std::span(result)));
  }
  waiting_since_ = now();
}

}  // namespace blockmap::server
