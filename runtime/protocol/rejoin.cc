// A stream outlives its link. Each side keeps what it has sent until the other acknowledges it, and
// on a new link both go on from the first byte that the other lacks. So no record is lost or comes
// twice, and the machines above notice only a delay.
#include <algorithm>

#include "base/status.h"
#include "runtime/protocol/machine.h"

namespace blockmap::protocol {
namespace {

using Standing = Peer::Standing;

constexpr int64_t kMinAcknowledgedBytes = 4096;

class StandIn final : public Link {
 public:
  void Flush() override {}
  void Close() override {}
  std::string address() const override { return ""; }
  int peer_memory() const override { return -1; }
  bool can_drop() const override { return true; }
};

}  // namespace

bool Machine::CanRejoin(const Peer& peer) {
  return peer.is_heard() && peer.incarnation != 0 && peer.link->can_drop();
}

// It only goes along with other records, and so wakes no one.
void Machine::Acknowledge(Peer& peer) {
  if (peer.received_bytes - peer.acknowledged_bytes < kMinAcknowledgedBytes || !CanRejoin(peer)) {
    return;
  }
  peer.acknowledged_bytes = peer.received_bytes;
  peer.link->outbox.Add({.kind = Kind::kAck, .offset = peer.received_bytes});
}

void Machine::Suspend(Peer& peer) {
  peer.stand_in = std::make_unique<StandIn>();
  // A copy, since the old link's last write may still be reading its own.
  peer.stand_in->outbox = peer.link->outbox;
  peer.link = peer.stand_in.get();
  peer.wants_dial = peer.is_dialed;
  log_(absl::StrCat("the connection with ", peer.name, " has dropped"));
}

void Machine::TryToReach(Peer& peer) {
  if (std::exchange(peer.wants_dial, false) && redial_ != nullptr) redial_(peer.index);
  // A firewall that has forgotten a connection says nothing, and may let a new one through. Either
  // side closes, since only one direction may be silent.
  if (peer.stand_in == nullptr && IsFaltering(peer) && !std::exchange(peer.is_doubted, true)) {
    peer.link->Close();
  }
}

Peer* Machine::FindSuspended(int pserver) const {
  const auto found = std::ranges::find_if(peers_, [&](const std::unique_ptr<Peer>& peer) {
    return peer->is_dialed && peer->index == pserver && peer->stand_in && peer->is_heard();
  });
  return found == peers_.end() ? nullptr : found->get();
}

void Machine::AskToRejoin(Peer& fresh) {
  fresh.is_rejoining = true;
  fresh.patience /= 5;  // There must be time left for another attempt.
  const Peer* known = FindSuspended(fresh.index);
  if (known == nullptr) return Cut(fresh);
  To(fresh).Add({.kind = Kind::kRejoin,
                 .step = kVersion,
                 .offset = known->received_bytes,
                 .size = incarnation_});
}

absl::Status Machine::OnRejoin(Peer& fresh, const Header& header) {
  const auto known = std::ranges::find_if(peers_, [&](const std::unique_ptr<Peer>& peer) {
    return !peer->is_dialed && CanRejoin(*peer) && peer->incarnation == header.size;
  });
  // Its link dropped before its Hello came. It sends that again, and is a stranger until then.
  if (known == peers_.end() && header.offset == 0 && !std::exchange(fresh.has_started_over, true)) {
    To(fresh).Add({Kind::kRejoined});
    fresh.received_bytes = 0;
    fresh.link->outbox.Continue({}, 0);
    return absl::OkStatus();
  }
  if (known == peers_.end() || header.step != kVersion || !fresh.link->can_drop()) {
    return BadInput("the pserver was started again, or has given up on this process");
  }
  To(fresh).Add({.kind = Kind::kRejoined, .offset = (*known)->received_bytes});
  return TakeOver(**known, fresh, header.offset);
}

absl::Status Machine::OnAnswerToRejoin(Peer& fresh, const Header& header) {
  Peer* const known = FindSuspended(fresh.index);
  if (known != nullptr && header.kind == Kind::kRejoined) {
    return TakeOver(*known, fresh, header.offset);
  }
  Cut(fresh);
  if (known == nullptr) return absl::OkStatus();
  const std::string text = TextOf(fresh.payload);
  if (header.kind == Kind::kAbort && !CanLose(*known)) Fail(absl::AbortedError(text));
  GiveUpOn(*known, absl::StrCat(known->name, " does not take this process back: ", text));
  return absl::OkStatus();
}

absl::Status Machine::TakeOver(Peer& known, Peer& fresh, int64_t position) {
  if (!fresh.link->outbox.Continue(known.link->outbox, position)) {
    return BadInput("it cannot go on from byte ", position);
  }
  std::swap(known.link, fresh.link);
  std::swap(known.stand_in, fresh.stand_in);
  peer_of_[known.link] = &known;
  if (fresh.stand_in == nullptr) peer_of_[fresh.link] = &fresh;
  fresh.is_rejoining = false;
  Cut(fresh);
  known.silence = {};
  known.is_doubted = false;
  To(known);
  log_(absl::StrCat("the connection with ", known.name, " is back"));
  return absl::OkStatus();
}

}  // namespace blockmap::protocol
