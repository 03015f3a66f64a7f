// An async job outlives a trainer that dies while it sends a step, so such a step must be applied
// by all pservers or by none. This is a two-phase commit. Each pserver tells pserver 0 that it has
// the whole step, and from then on only pserver 0 decides whether it is applied.
#include <algorithm>

#include "runtime/server/pserver_machine.h"

namespace blockmap::server {

using protocol::Kind;

namespace {

protocol::Header RecordOfStep(Kind kind, const Seat& seat) {
  return {.kind = kind, .index = seat.contribution().rank, .step = seat.contribution().step};
}

}  // namespace

void PserverMachine::Prepare(Seat& seat) {
  prepared_.push_back(&seat);
  if (index_ == 0) return CommitPreparedSteps();
  if (pservers_.contains(0)) To(*pservers_[0]).Add(RecordOfStep(Kind::kPrepared, seat));
}

void PserverMachine::CommitPreparedSteps() {
  if (index_ != 0) return;
  std::erase_if(prepared_, [&](Seat* seat) {
    const update::Contribution& step = seat->contribution();
    if (IsHeld(*seat) || !others_prepared_.AllHave(step.rank, step.step)) return false;
    for (const auto& each : pservers_) {
      if (others_prepared_.takes_part(each.first)) {
        To(*each.second).Add(RecordOfStep(Kind::kCommit, *seat));
      }
    }
    committed_.push_back(seat);
    may_advance_ = true;
    return true;
  });
}

absl::Status PserverMachine::OnCommitRecord(Peer& peer, const Header& header) {
  const bool is_for_pserver_0 = header.kind == Kind::kPrepared || header.kind == Kind::kWithdraw;
  if (map_.mode != Mode::kAsync || is_for_pserver_0 != (index_ == 0) || header.index < 0 ||
      header.index >= map_.trainers) {
    return Unexpected(header);
  }
  Seat& seat = seats_[header.index];
  const bool is_prepared =
      std::ranges::count(prepared_, &seat) > 0 && seat.contribution().step == header.step;
  if (header.kind == Kind::kPrepared) {
    others_prepared_.Add(peer.index, header.index, header.step);
    CommitPreparedSteps();
  } else if (header.kind == Kind::kWithdraw) {
    // If the step is committed already, that pserver hears so first and passes over this answer.
    others_prepared_.Withdraw(peer.index, header.index);
    To(peer).Add({.kind = Kind::kDiscard, .index = header.index, .step = header.step});
  } else if (header.kind == Kind::kDiscard) {
    if (is_prepared && seat.peer == nullptr) Discard(seat);
  } else {
    if (!is_prepared) return Unexpected(header);
    std::erase(prepared_, &seat);
    committed_.push_back(&seat);
    may_advance_ = true;
  }
  return absl::OkStatus();
}

void PserverMachine::SettleAbandonedStep(Seat& seat) {
  if (seat.state == Seat::State::kOpen) {
    trace_.End(seat.track());
    return Discard(seat);
  }
  if (std::ranges::count(prepared_, &seat) == 0) return;
  if (index_ == 0 || !pservers_.contains(0)) return Discard(seat);
  To(*pservers_[0]).Add(RecordOfStep(Kind::kWithdraw, seat));
}

void PserverMachine::Discard(Seat& seat) {
  std::erase(prepared_, &seat);
  --opened_;
  Vacate(seat);
}

}  // namespace blockmap::server
