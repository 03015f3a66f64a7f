#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "proto/wire.pb.h"
#include "runtime/job/dismissal.h"
#include "runtime/server/pserver_machine.h"

namespace blockmap::server {
namespace {

using protocol::Bytes;
using protocol::BytesOf;
using protocol::Kind;
using protocol::PserverName;
using protocol::SecondsText;
using Standing = protocol::Peer::Standing;

constexpr int64_t kMaxHelloBytes = 4096;
constexpr int64_t kMaxWelcomeBytes = int64_t{1} << 20;
constexpr absl::string_view kSavingNews = "a checkpoint to be written";

// No op of an update has more than two, and no block's update has nearly so many ops.
int64_t MostTotals(const BlockMap& map) { return 64 * (std::ssize(map.persistables) + 1); }

bool HasFrozenTensors(const BlockMap& map) {
  return std::ranges::count(map.persistables, PersistableClass::kFrozen, &Persistable::kind) >
         std::ranges::count_if(map.variables, &Variable::frozen);
}

}  // namespace

PserverMachine::PserverMachine(const PserverSettings& settings, update::Shard& shard,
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
      profile_(settings.profile),
      store_(settings.store),
      errands_(settings.errands),
      take_request_(settings.take_request),
      watches_dismissal_(settings.watches_dismissal),
      has_init_file_(settings.has_init_file),
      state_limits_(StateLimitsOf(map_)),
      most_totals_(MostTotals(map_)),
      has_frozen_tensors_(HasFrozenTensors(map_)),
      round_(shard, settings.slice_elements),
      desk_(shard.compiled().stages, most_totals_),
      others_prepared_(map_),
      step_rates_(shard) {
  start_.is_done = store_ == nullptr;
  // A trainer has one request for each block at a time, and the answers before it may still await
  // their acknowledgement.
  most_held_bytes_ = state_limits_.bytes + 4 * protocol::kMaxRangeBytes;
  for (const OwnedBlock& owned : shard.arena().blocks)
    most_held_bytes_ += 3 * (owned.variable->hashing ? protocol::kMaxKeyBytes : owned.bytes());
  for (int rank = 0; rank < map_.trainers; ++rank)
    seats_.emplace_back(shard, trainer_layout_, rank, profile_);
}

bool PserverMachine::needs_coordinator() const {
  const auto is_shared = [](const update::Stage& stage) { return stage.participants > 0; };
  return index_ != 0 &&
         (links_all_pservers() || std::ranges::any_of(shard_.compiled().stages, is_shared));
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

int64_t PserverMachine::MostPayloadBytes(const Peer& peer, const Header& header) const {
  const std::vector<OwnedBlock>& blocks = shard_.arena().blocks;
  if (peer.standing != Standing::kMember) return peer.is_dialed ? kMaxWelcomeBytes : kMaxHelloBytes;
  if (peer.is_pserver) return kMaxHelloBytes + most_totals_ * int64_t{sizeof(PartialTotal)};
  if (header.kind == Kind::kAssign || header.kind == Kind::kAssignKeys)
    return protocol::kMaxRangeBytes;
  if (header.kind == Kind::kRetainKeys) return protocol::kMaxKeyBytes;
  if (header.kind == Kind::kReduce) {
    return protocol::kMaxReducedValues * int64_t{sizeof(double)} + protocol::kMaxPurposeBytes;
  }
  if (header.kind != Kind::kAskRows || header.index < 0 || header.index >= std::ssize(blocks)) {
    return kMaxHelloBytes;
  }
  return blocks[header.index].most_ids() * int64_t{sizeof(int64_t)};
}

absl::StatusOr<std::span<std::byte>> PserverMachine::Place(Peer& peer, const Header& header) {
  const bool is_gradient = header.kind == Kind::kGradient || header.kind == Kind::kGradientRows;
  const bool is_offer = header.kind == Kind::kOffer;
  if (peer.standing != Standing::kMember ||
      !(is_gradient || is_offer || header.kind == Kind::kState)) {
    return PlaceInScratch(peer, header, MostPayloadBytes(peer, header));
  }
  if (peer.is_pserver) return Unexpected(header);
  Seat& seat = seats_[peer.index];
  if (is_gradient && seat.state == Seat::State::kOpen) return seat.PlaceGradient(header);
  if (is_offer && seat.state == Seat::State::kIdle) return seat.PlaceOffer(header);
  if (is_gradient || store_ == nullptr || index_ != 0 || seat.state != Seat::State::kIdle ||
      header.payload_bytes > state_limits_.bytes) {
    return Unexpected(header);
  }
  seat.arriving_state.resize(header.payload_bytes);
  return std::as_writable_bytes(std::span(seat.arriving_state));
}

absl::Status PserverMachine::OnRecord(Peer& peer, const Header& header, Bytes payload) {
  if (peer.standing == Standing::kStranger) {
    if (header.kind == Kind::kHello) return OnHello(peer, header, payload);
    if (header.kind != Kind::kAskStatus) return Unexpected(header);
    Part(peer, Kind::kStatus, StatusLine());
    return absl::OkStatus();
  }
  if (peer.standing == Standing::kGuest) return OnGuestRecord(peer, header, payload);
  if (header.kind == Kind::kPing) {
    if (peer.is_pserver && !payload.empty()) waiting_since_ = now();  // It is writing its shard.
    return absl::OkStatus();
  }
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
  RETURN_IF_ERROR(CheckTerms({hello.start(), hello.batches()}));
  if (!hello.from_pserver()) {
    MakeRoomFor(seats_[index]);
  } else if (met_.contains(index) && pservers_.contains(index) && IsFaltering(*pservers_[index])) {
    Fail(absl::AbortedError(absl::StrCat(name, " was started again alone, and has lost the job's ",
                                         "values; start all processes again")));
  }
  if (outcome()) return absl::OkStatus();
  if (hello.from_pserver() ? pservers_.contains(index) || met_.contains(index)
                           : !seats_[index].is_open_to_a_new_process()) {
    return BadInput("the job has a ", name, " already; give each process an index of its own");
  }
  if (hello.from_pserver()) {
    pservers_[index] = &peer;
  } else if (seats_[index].is_stepping()) {
    // That step still reads the earlier process's memory.
    seats_[index].successor = &peer;
  } else {
    RETURN_IF_ERROR(seats_[index].Reserve(peer));
    seats_[index].batches = hello.batches();
  }
  peer.name = hello.from_pserver() ? PserverName(map_, index) : name;
  peer.is_pserver = hello.from_pserver();
  peer.index = index;
  peer.incarnation = hello.incarnation();
  peer.standing = Standing::kGuest;
  PingEvery(peer, hello.ping_milliseconds());
  proto::Welcome welcome;
  welcome.set_ping_milliseconds(wanted_ping_milliseconds());
  welcome.set_start(terms_.start);
  welcome.set_keeps_checkpoints(store_ != nullptr);
  welcome.set_seed(shard_.seed());
  welcome.set_saves_by_default(store_ != nullptr && store_->options().only_if_trained);
  welcome.set_is_continued(store_ != nullptr && !store_->options().continue_from.empty());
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
    return (seat.state != Seat::State::kVacant || seat.has_ever_joined) && !seat.batches.empty();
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
    if (welcome.keeps_checkpoints() != (store_ != nullptr)) {
      Fail(BadInput("only one of pserver 0 and pserver ", index_,
                    " has --checkpoints; give it to every pserver"));
      return absl::OkStatus();
    }
    PingEvery(peer, welcome.ping_milliseconds());
    To(peer).Add({Kind::kJoin});
    pservers_[0] = &peer;
  } else if (header.kind != Kind::kJoin) {
    return Unexpected(header);
  } else if (!peer.is_pserver) {
    if (seats_[peer.index].peer == &peer) OnJoin(seats_[peer.index]);
  } else if (start_.has_begun) {
    AskToLoad(peer);
  }
  if (peer.is_pserver) met_.insert(peer.index);
  peer.standing = Standing::kMember;
  may_advance_ = true;
  return absl::OkStatus();
}

void PserverMachine::OnJoin(Seat& seat) {
  if (watches_dismissal_ && joined_ == 0) WatchDismissal();
  seat.state = Seat::State::kDue;
  seat.is_new = true;
  seat.away_since.reset();
  seat.mark = 0;
  unreached_.clear();
  if (std::exchange(seat.has_ever_joined, true)) {
    log_(absl::StrCat(seat.peer->name, " is back, after ", Counted(seat.steps, "step")));
  } else if (++joined_ == map_.trainers) {
    log_("every trainer has joined");
    for (const Seat& other : seats_) {
      if (index_ == 0 && other.peer != nullptr && &other != &seat)
        To(*other.peer).Add({Kind::kJoin});
    }
  }
  if (index_ == 0 && joined_ == map_.trainers) To(*seat.peer).Add({Kind::kJoin});
  if (steps_ == start_.step) waiting_since_ = last_step_end_ = now();
}

std::string PserverMachine::Awaited() const {
  if (std::string absent = links_all_pservers() ? AbsentPservers() : ""; !absent.empty())
    return absent;
  if (!start_.is_done) return "the pservers to load their values";
  if (saves_.is_writing && saves_.is_paused) return std::string(kSavingNews);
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
    return !seat.finished && seat.state != Seat::State::kClosed && !seat.meeting &&
           (!holds_some_back || seat.steps == slowest);
  });
  if (trainers.empty() && stepping_.empty() &&
      std::ranges::any_of(seats_, [&](const Seat& seat) { return IsHeld(seat); })) {
    return std::string(kSavingNews);
  }
  if (!trainers.empty() || round_.state() != update::Round::State::kNeedsTotals) return trainers;
  return index_ == 0 ? "the other pservers' sums" : "the totals from pserver 0";
}

std::string PserverMachine::News(const Peer& peer) const {
  if (saves_.is_writing) return std::string(kSavingNews);
  if (peer.is_pserver) return "";
  if (IsSavePostponed()) {
    return TrainersWhere(seats_, [](const Seat& seat) { return seat.is_postponing; }) +
           " to get to where it can be saved";
  }
  const Seat::State state = seats_[peer.index].state;
  const bool is_kept_waiting =
      seats_[peer.index].meeting || state == Seat::State::kClosed || state == Seat::State::kDue;
  return is_kept_waiting && now() - waiting_since_ >= peer.ping_every / 2 ? Awaited() : "";
}

// If a trainer that has postponed stops stepping, it is the pserver that times out.
bool PserverMachine::IsSaving() const { return saves_.is_writing || IsSavePostponed(); }

std::string PserverMachine::StatusLine() const {
  const std::string awaited = Awaited();
  std::string stage = absl::StrCat("step ", steps_ + 1);
  if (!takes_steps_) stage = "idle, with no block";
  if (finished_ == map_.trainers) stage = absl::StrCat("done after ", Counted(steps_, "step"));
  if (!start_.is_done) stage = "starting";
  if (awaited.empty()) return absl::StrCat(stage, ": updating");
  return absl::StrCat(stage, ": waiting ", SecondsText(now() - waiting_since_), " for ", awaited);
}

void PserverMachine::OnTick() {
  const SaveRequest request = take_request_ ? take_request_() : SaveRequest::kNone;
  if (request != SaveRequest::kNone) AskForSave(request == SaveRequest::kSaveAndStop);
  if (!outcome()) CheckAbsences();
  if (outcome()) return;
  if (!takes_steps_ && joined_ == map_.trainers) return;
  const protocol::Duration waited = now() - waiting_since_;
  if (options_.step_timeout && waited >= *options_.step_timeout && joined_ == map_.trainers &&
      finished_ < map_.trainers && start_.is_done && !saves_.is_writing) {
    if (const std::string awaited = Awaited(); !awaited.empty() && awaited != kSavingNews) {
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
