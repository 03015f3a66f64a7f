#include <algorithm>

#include "absl/strings/str_join.h"
#include "proto/wire.pb.h"
#include "runtime/server/pserver_machine.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::server {
namespace {

using protocol::Bytes;
using protocol::BytesOf;
using protocol::Kind;
using protocol::PserverName;
using protocol::SecondsText;
using Standing = protocol::Peer::Standing;

constexpr int64_t kMostHelloBytes = 4096;
// Room for the sums of a million totals, or for 128 million ids of one block.
constexpr int64_t kMostMemberBytes = int64_t{1} << 30;

template <typename Wanted>
std::string TrainersWhere(const std::vector<Seat>& seats, const Wanted& wanted) {
  std::vector<int> ranks;
  for (const Seat& seat : seats) {
    if (wanted(seat)) ranks.push_back(seat.contribution().rank);
  }
  if (ranks.empty()) return "";
  // Few enough are each named in full, so that a search for "trainer 1" finds them.
  if (ranks.size() > 4) return absl::StrCat("trainers ", IndexRanges(ranks));
  return absl::StrCat("trainer ", absl::StrJoin(ranks, ", trainer "));
}

}  // namespace

PserverMachine::PserverMachine(const PserverSettings& settings, const update::Shard& shard,
                               PserverLog& step_log, Trace& trace, protocol::Logger log)
    : Machine(settings.job, {.start = settings.start}, std::move(log)),
      index_(settings.index),
      staleness_(settings.staleness),
      shard_(shard),
      map_(shard.map()),
      takes_steps_(index_ == 0 || !shard.arena().blocks.empty()),
      trainer_layout_(map_),
      step_log_(step_log),
      trace_(trace),
      round_(shard, settings.slice_elements),
      desk_(shard.compiled().stages) {
  for (int rank = 0; rank < map_.trainers; ++rank)
    seats_.emplace_back(shard, trainer_layout_, rank);
}

bool PserverMachine::needs_coordinator() const {
  const auto is_shared = [](const update::Stage& stage) { return stage.participants > 0; };
  return index_ != 0 && std::ranges::any_of(shard_.compiled().stages, is_shared);
}

void PserverMachine::OnOpened(Peer& peer) {
  if (!peer.is_pserver) return;
  peer.name = PserverName(map_, peer.index);
  peer.standing = Standing::kGuest;
  SayHello(peer, map_, true, index_);
}

// In a job of no steps pserver 0 may be done before this one reaches it, so this is no failure yet.
void PserverMachine::DialFailed(int pserver, const std::string& reason) {
  log_(absl::StrCat("cannot reach ", PserverName(map_, pserver), ": ", reason));
}

absl::StatusOr<std::span<std::byte>> PserverMachine::Place(Peer& peer, const Header& header) {
  if (peer.standing != Standing::kMember) {
    return PlaceInScratch(peer, header, peer.is_pserver ? kMostMemberBytes : kMostHelloBytes);
  }
  if (header.kind != Kind::kGradient && header.kind != Kind::kGradientRows) {
    return PlaceInScratch(peer, header, kMostMemberBytes);
  }
  if (peer.is_pserver || seats_[peer.index].state != Seat::State::kOpen) return Unexpected(header);
  return seats_[peer.index].PlaceGradient(header);
}

absl::Status PserverMachine::OnRecord(Peer& peer, const Header& header, Bytes payload) {
  if (peer.standing == Standing::kStranger) {
    if (header.kind == Kind::kHello) return OnHello(peer, header, payload);
    if (header.kind != Kind::kAskStatus) return Unexpected(header);
    Part(peer, Kind::kStatus, StatusLine());
    return absl::OkStatus();
  }
  if (peer.standing == Standing::kGuest) return OnGuestRecord(peer, header, payload);
  if (header.kind == Kind::kPing) return absl::OkStatus();
  return peer.is_pserver ? OnPserverRecord(peer, header, payload)
                         : OnTrainerRecord(seats_[peer.index], header, payload);
}

absl::Status PserverMachine::OnHello(Peer& peer, const Header& header, Bytes payload) {
  if (header.step != protocol::kVersion) {
    return BadInput("it speaks version ", header.step, " of the protocol and the pserver version ",
                    protocol::kVersion, "; run one release of blockmap throughout a job");
  }
  proto::Hello hello;
  if (!hello.ParseFromArray(payload.data(), static_cast<int>(payload.size()))) {
    return Unexpected(header);
  }
  if (hello.fingerprint() != map_.fingerprint) {
    return BadInput("its plan has the fingerprint ", QuoteIfOdd(hello.fingerprint()),
                    " and the pserver's ", map_.fingerprint, "; give every process the same plan");
  }
  if (hello.pserver() != index_) {
    return BadInput("it takes pserver ", index_, " for pserver ", hello.pserver(),
                    "; list the endpoints in the same order everywhere");
  }
  if (hello.trainers() != map_.trainers) {
    return BadInput("it counts ", Counted(hello.trainers(), "trainer"), " and the pserver ",
                    map_.trainers, "; give every process the same count");
  }
  const int index = hello.index();
  const std::string name = absl::StrCat(hello.from_pserver() ? "pserver " : "trainer ", index);
  if (hello.from_pserver() ? index_ != 0 || index <= 0 || index >= std::ssize(map_.pservers)
                           : index < 0 || index >= map_.trainers) {
    return BadInput("the pserver expects no ", name);
  }
  if (hello.from_pserver() ? pservers_.contains(index)
                           : seats_[index].state != Seat::State::kVacant) {
    return BadInput("the job has a ", name, " already; give each process an index of its own");
  }
  RETURN_IF_ERROR(CheckTerms({hello.start(), hello.batches()}));
  if (hello.from_pserver()) {
    pservers_[index] = &peer;
  } else {
    RETURN_IF_ERROR(seats_[index].Reserve(peer));
    seats_[index].batches = hello.batches();
  }
  peer.name = hello.from_pserver() ? PserverName(map_, index) : name;
  peer.is_pserver = hello.from_pserver();
  peer.index = index;
  peer.standing = Standing::kGuest;
  PingEvery(peer, hello.ping_milliseconds());
  proto::Welcome welcome;
  welcome.set_ping_milliseconds(wanted_ping_milliseconds());
  welcome.set_start(terms_.start);
  welcome.set_rate_is_settable(shard_.rate_is_settable());
  for (const std::string& scalar : shard_.compiled().received_scalars) welcome.add_scalars(scalar);
  To(peer).Add({Kind::kWelcome}, BytesOf(welcome.SerializeAsString()));
  return absl::OkStatus();
}

absl::Status PserverMachine::CheckTerms(const protocol::Terms& terms) const {
  if (!terms.start.empty() && terms.start != terms_.start) {
    return BadInput("it has ", protocol::TextOf(BytesOf(terms.start)), ", but the pserver ",
                    terms_.start, "; give every process the same");
  }
  const auto other = std::ranges::find_if(seats_, [](const Seat& seat) {
    return seat.state != Seat::State::kVacant && !seat.batches.empty();
  });
  if (terms.batches.empty() || other == seats_.end() || other->batches == terms.batches) {
    return absl::OkStatus();
  }
  return BadInput("it has ", protocol::TextOf(BytesOf(terms.batches)), ", but trainer ",
                  other->contribution().rank, " ", protocol::TextOf(BytesOf(other->batches)),
                  "; give every trainer the same");
}

absl::Status PserverMachine::OnGuestRecord(Peer& peer, const Header& header, Bytes payload) {
  if (header.kind == Kind::kPing && !payload.empty()) {
    unreached_ = absl::StrCat("; ", peer.name, " had no answer from ", protocol::TextOf(payload));
  }
  if (header.kind == Kind::kPing || header.kind == Kind::kBye) return absl::OkStatus();
  if (peer.is_pserver && peer.index == 0) {
    proto::Welcome welcome;
    if (header.kind != Kind::kWelcome ||
        !welcome.ParseFromArray(payload.data(), static_cast<int>(payload.size()))) {
      return Unexpected(header);
    }
    PingEvery(peer, welcome.ping_milliseconds());
    To(peer).Add({Kind::kJoin});
    pservers_[0] = &peer;
    met_coordinator_ = true;
  } else if (header.kind != Kind::kJoin) {
    return Unexpected(header);
  } else if (!peer.is_pserver) {
    seats_[peer.index].state = Seat::State::kDue;
    unreached_.clear();
    if (++joined_ == map_.trainers) {
      log_("every trainer has joined");
      for (const Seat& seat : seats_) {
        if (index_ == 0 && seat.peer != nullptr) To(*seat.peer).Add({Kind::kJoin});
      }
    }
    if (steps_ == 0) waiting_since_ = last_step_end_ = now();
  }
  peer.standing = Standing::kMember;
  may_advance_ = true;
  return absl::OkStatus();
}

void PserverMachine::OnGone(Peer& peer) {
  if (peer.is_pserver) {
    pservers_.erase(peer.index);
  } else if (peer.index >= 0) {
    seats_[peer.index].Detach();
  }
}

std::string PserverMachine::Awaited() const {
  if (finished_ == map_.trainers || !takes_steps_) {
    return TrainersWhere(seats_, [&](const Seat& seat) {
      return joined_ < map_.trainers ? !seat.has_joined() : seat.state != Seat::State::kLeft;
    });
  }
  const bool holds_some_back =
      staleness_.has_value() && std::ranges::any_of(seats_, [](const Seat& seat) {
        return seat.state == Seat::State::kDue && !seat.finished;
      });
  const int64_t slowest = SlowestSteps();
  std::string trainers = TrainersWhere(seats_, [&](const Seat& seat) {
    return !seat.finished && seat.state != Seat::State::kClosed &&
           (!holds_some_back || seat.steps == slowest);
  });
  if (!trainers.empty() || round_.state() != update::Round::State::kNeedsTotals) return trainers;
  return index_ == 0 ? "the other pservers' sums" : "the totals from pserver 0";
}

std::string PserverMachine::News(const Peer& peer) const {
  if (peer.is_pserver) return "";
  const Seat::State state = seats_[peer.index].state;
  const bool is_kept_waiting = state == Seat::State::kClosed || state == Seat::State::kDue;
  return is_kept_waiting && now() - waiting_since_ >= peer.ping_every / 2 ? Awaited() : "";
}

std::string PserverMachine::StatusLine() const {
  const std::string awaited = Awaited();
  std::string stage = absl::StrCat("step ", steps_ + 1);
  if (!takes_steps_) stage = "idle, with no block";
  if (finished_ == map_.trainers) stage = absl::StrCat("done after ", Counted(steps_, "step"));
  if (awaited.empty()) return absl::StrCat(stage, ": updating");
  return absl::StrCat(stage, ": waiting ", SecondsText(now() - waiting_since_), " for ", awaited);
}

void PserverMachine::OnTick() {
  if (now() >= options_.connect_timeout) {
    const std::string absent =
        needs_coordinator() && !met_coordinator_
            ? PserverName(map_, 0)
            : TrainersWhere(seats_, [](const Seat& seat) { return !seat.has_joined(); });
    if (!absent.empty()) {
      return Fail(absl::DeadlineExceededError(
          absl::StrCat(absent, " did not join pserver ", index_, " within ",
                       SecondsText(options_.connect_timeout), unreached_)));
    }
  }
  if (!takes_steps_ && joined_ == map_.trainers) return;
  const protocol::Duration waited = now() - waiting_since_;
  if (options_.step_timeout && waited >= *options_.step_timeout && joined_ == map_.trainers &&
      finished_ < map_.trainers) {
    if (const std::string awaited = Awaited(); !awaited.empty()) {
      return Fail(absl::DeadlineExceededError(
          absl::StrCat("step ", steps_ + 1, " timed out: pserver ", index_, " waited ",
                       SecondsText(waited), " for ", awaited)));
    }
  }
  if (std::min(waited, now() - last_report_) >= report_period()) {
    last_report_ = now();
    log_(StatusLine());
  }
}

}  // namespace blockmap::server
