// Whom a job can do without, and for how long. An async trainer may be away and come back; the
// process that comes back has another incarnation, so the earlier one is never heard again.
#include <algorithm>

#include "base/status.h"
#include "runtime/job/dismissal.h"
#include "runtime/server/pserver_machine.h"

namespace blockmap::server {

using protocol::PserverName;
using protocol::SecondsText;

bool PserverMachine::CanLose(const Peer& peer) const {
  if (!peer.is_pserver) return map_.mode == Mode::kAsync || seats_[peer.index].finished;
  // What is left to lose is the other's Bye.
  if (finished_ < map_.trainers) return false;
  if (store_ == nullptr) return true;
  return index_ == 0 ? HasSavedLast() : saves_.ordered == saves_.taken && !saves_.is_writing;
}

// One that waits for the others has yet to read the result.
bool PserverMachine::MayReturn(const Seat& seat) const {
  return map_.mode == Mode::kAsync &&
         (!seat.finished || (seat.state == Seat::State::kDue && finished_ < map_.trainers));
}

void PserverMachine::OnGone(Peer& peer) {
  may_advance_ = true;
  if (peer.is_pserver) {
    const auto found = pservers_.find(peer.index);
    if (found != pservers_.end() && found->second == &peer) pservers_.erase(found);
    for (Seat& seat : seats_) {
      const bool is_abandoned = seat.peer == nullptr && seat.is_stepping();
      if (peer.index == 0 && is_abandoned && !outcome()) SettleAbandonedStep(seat);
    }
    return;
  }
  if (peer.index < 0) return;
  Seat& seat = seats_[peer.index];
  if (seat.successor == &peer) {
    seat.successor = nullptr;
    return;
  }
  seat.Detach();
  if (!seat.has_joined() || seat.state == Seat::State::kLeft || outcome()) return;
  if (!MayReturn(seat)) return Leave(seat);
  if (std::exchange(seat.finished, false)) --finished_;
  seat.away_since = now();
  seat.is_stepping() ? SettleAbandonedStep(seat) : Vacate(seat);
}

void PserverMachine::Vacate(Seat& seat) {
  seat.state = Seat::State::kVacant;
  may_advance_ = true;
  Peer* const successor = std::exchange(seat.successor, nullptr);
  if (successor == nullptr) return;
  if (const absl::Status status = seat.Reserve(*successor); !status.ok()) {
    return Part(*successor, protocol::Kind::kRefuse, status.message());
  }
  if (successor->standing == Peer::Standing::kMember) OnJoin(seat);
}

void PserverMachine::MakeRoomFor(Seat& seat) {
  Peer* const holder = seat.peer != nullptr ? seat.peer : seat.successor;
  if (holder != nullptr && IsFaltering(*holder) && (MayReturn(seat) || !seat.has_joined())) {
    log_(absl::StrCat("a new process takes the place of ", holder->name, ", which is silent"));
    Cut(*holder);
  }
}

std::string PserverMachine::AbsentPservers() const {
  if (index_ != 0) return needs_coordinator() && met_.empty() ? PserverName(map_, 0) : "";
  for (int index = 1; links_all_pservers() && index < std::ssize(map_.pservers); ++index) {
    if (!met_.contains(index)) return PserverName(map_, index);
  }
  return "";
}

void PserverMachine::CheckAbsences() {
  const bool is_dismissed = IsDismissed();
  const bool is_overdue = now() >= options_.connect_timeout;
  if (!is_overdue && !is_dismissed) return;
  const std::string timeout = SecondsText(options_.connect_timeout);
  std::string absent = is_overdue ? AbsentPservers() : "";
  if (absent.empty() && (map_.mode == Mode::kSync || joined_ == 0)) {
    absent = TrainersWhere(seats_, [](const Seat& seat) { return !seat.has_ever_joined; });
  }
  if (!absent.empty()) {
    return Fail(absl::DeadlineExceededError(absl::StrCat(
        absent, " did not join pserver ", index_,
        is_overdue ? " within " + timeout : " before it exited", unreached_, dial_hint_)));
  }
  bool may_come = finished_ == map_.trainers;
  for (Seat& seat : seats_) {
    if (!seat.has_ever_joined && !seat.away_since) {
      seat.away_since.emplace();
      may_advance_ = true;
    }
    may_come |=
        !seat.finished && (seat.state != Seat::State::kVacant || !seat.away_since ||
                           (!is_dismissed && now() - *seat.away_since < options_.connect_timeout));
  }
  if (may_come) return;
  absent = TrainersWhere(seats_, [](const Seat& seat) { return !seat.finished; });
  const std::string message =
      is_dismissed ? absent + " exited without finishing"
                   : absl::StrCat("there has been no sign of ", absent, " for ", timeout);
  if (finished_ == 0) return Fail(absl::DeadlineExceededError(message));
  // What the others have trained is saved first.
  unfinished_ = absl::DeadlineExceededError(
      absl::StrCat(message, ", so the job lacks the steps that were left there",
                   store_ == nullptr ? "" : "; --resume takes them"));
  for (Seat& seat : seats_) {
    if (!seat.finished) Leave(seat);
  }
}

}  // namespace blockmap::server
