#include <algorithm>
#include <cmath>
#include <limits>

#include "base/status.h"
#include "runtime/server/pserver_machine.h"

namespace blockmap::server {

using protocol::Bytes;
using protocol::Kind;
using update::Round;

namespace {

constexpr int kOwnTrack = 0;

}  // namespace

std::vector<std::string> PserverMachine::TrackNames(int trainers) {
  std::vector<std::string> names = {"steps"};
  for (int rank = 0; rank < trainers; ++rank) names.push_back(absl::StrCat("from trainer ", rank));
  return names;
}

absl::Status PserverMachine::OnOpen(Seat& seat, const Header& header) {
  const double rate = protocol::FromField(header.offset);
  if (seat.finished || !takes_steps_ || header.step != seat.steps + 1 || header.size < 0 ||
      header.size > protocol::kMaxSamples ||
      !(std::isnan(rate) || (std::isfinite(rate) && shard_.rate_is_settable()))) {
    return Unexpected(header);
  }
  if (index_ == 0 && store_ != nullptr && !store_->can_save().ok()) {
    Fail(store_->can_save());
    return absl::OkStatus();
  }
  seat.Open(header);
  trace_.Begin(seat.track(), "receive", header.step);
  ++opened_;
  may_advance_ = true;
  return absl::OkStatus();
}

absl::Status PserverMachine::OnTrainerRecord(Seat& seat, const Header& header, Bytes payload) {
  const bool is_idle = seat.state == Seat::State::kIdle && !seat.meeting;
  const bool is_open = seat.state == Seat::State::kOpen;
  // Its values are spoiled, and a trainer that failed on them would break the last good save off.
  const bool is_read = header.kind == Kind::kAskRows || header.kind == Kind::kAskRange ||
                       header.kind == Kind::kAskKeys;
  if (saves_.is_halted && is_read) return absl::OkStatus();
  switch (header.kind) {
    case Kind::kOpen:
      return is_idle ? OnOpen(seat, header) : Unexpected(header);
    case Kind::kScalar:
      may_advance_ = true;
      return is_open ? seat.TakeScalar(header) : Unexpected(header);
    case Kind::kGradient:
    case Kind::kGradientRows:
      RETURN_IF_ERROR(seat.TakeGradient(header));
      round_.NoteArrival(header.index);
      return absl::OkStatus();
    case Kind::kAbsent:
      if (!is_open) break;
      RETURN_IF_ERROR(seat.TakeAbsence(header));
      round_.NoteArrival(header.index);
      return absl::OkStatus();
    case Kind::kOffer:
      return absl::OkStatus();
    case Kind::kAskValues:
    case Kind::kAssign:
    case Kind::kAssignKeys:
    case Kind::kRetainKeys:
    case Kind::kReduce:
      return is_idle && !seat.finished ? OnInterludeRecord(seat, header, payload)
                                       : Unexpected(header);
    case Kind::kClose:
      return is_open ? OnClose(seat) : Unexpected(header);
    case Kind::kAskRows:
      if (!is_idle && !is_open) break;
      RETURN_IF_ERROR(seat.SendRows(header, payload, To(*seat.peer)));
      FailIfDeviceHas();
      return absl::OkStatus();
    case Kind::kAskKeys:
      return is_idle ? SendKeys(seat, header) : Unexpected(header);
    case Kind::kAskRange: {
      ASSIGN_OR_RETURN(const Bytes values, shard_.Range(header.index, header.offset, header.size));
      if (!is_idle || std::ssize(values) > protocol::kMaxRangeBytes) break;
      shard_.Read(values, To(*seat.peer).Reserve({Kind::kRange}, std::ssize(values)).data());
      FailIfDeviceHas();
      return absl::OkStatus();
    }
    case Kind::kFinish:
      if (!is_idle || seat.finished) break;
      if (header.size != 0) {
        seat.state = Seat::State::kDue;
      } else {
        To(*seat.peer).Add({Kind::kFinished});
      }
      Finish(seat);
      return absl::OkStatus();
    case Kind::kBye:
      // The others would go on as if one that has failed had finished.
      if (!seat.finished) break;
      Leave(seat);
      return absl::OkStatus();
    case Kind::kState:
      return OnStateRecord(seat, header);
    case Kind::kMark:
      if (!is_idle || store_ == nullptr || (index_ == 0 && header.size > saves_.announced)) break;
      seat.mark = header.size;
      seat.is_postponing = false;
      may_advance_ = true;
      return absl::OkStatus();
    case Kind::kPostpone:
      return is_idle ? OnPostpone(seat, header) : Unexpected(header);
    case Kind::kAskSave:
      if (store_ == nullptr) break;
      AskForSave(header.size != 0);
      return absl::OkStatus();
    default:
      break;
  }
  return Unexpected(header);
}

// Failing takes back the records that were just filled.
void PserverMachine::FailIfDeviceHas() {
  if (const absl::Status status = shard_.CheckDevice(); !status.ok()) FailByItself(status);
}

void PserverMachine::FailByItself(const absl::Status& status) {
  Fail(absl::IsAborted(status) ? status : InContext(absl::StrCat("pserver ", index_), status));
}

absl::Status PserverMachine::OnClose(Seat& seat) {
  RETURN_IF_ERROR(seat.Close());
  trace_.End(seat.track());
  seat.waited += now() - seat.free_since;
  may_advance_ = true;
  if (map_.mode == Mode::kAsync) {
    Prepare(seat);
    return absl::OkStatus();
  }
  // It is only now known that a block of which no rows came gets none.
  for (int block = 0; block < std::ssize(shard_.arena().blocks); ++block) {
    if (shard_.arena().blocks[block].variable->push_rows) round_.NoteArrival(block);
  }
  return absl::OkStatus();
}

void PserverMachine::Finish(Seat& seat) {
  seat.is_postponing = false;
  if (!std::exchange(seat.finished, true) && ++finished_ == map_.trainers) waiting_since_ = now();
  may_advance_ = true;
}

void PserverMachine::Leave(Seat& seat) {
  seat.state = Seat::State::kLeft;
  ++left_;
  Finish(seat);
}

absl::Status PserverMachine::OnPserverRecord(Peer& peer, const Header& header, Bytes payload) {
  if (header.kind == Kind::kBye) {
    return index_ == 0 && !HasSavedLast() ? Unexpected(header) : absl::OkStatus();
  }
  if (header.kind >= Kind::kPrepared && header.kind <= Kind::kDiscard) {
    return OnCommitRecord(peer, header);
  }
  if (store_ != nullptr && header.kind >= Kind::kLoad) {
    return header.kind <= Kind::kGo ? OnStartRecord(peer, header, payload)
                                    : OnSaveRecord(peer, header, payload);
  }
  if (header.step != steps_ + 1) return Unexpected(header);
  may_advance_ = true;
  if (header.kind == Kind::kPartialTotals && index_ == 0) {
    return desk_.Add(peer.index, header.index, protocol::ItemsOf<PartialTotal>(payload));
  }
  if (header.kind != Kind::kTotals || index_ == 0 || !totals_offered_ ||
      payload.size() != round_.stage().totals.size() * sizeof(double)) {
    return Unexpected(header);
  }
  totals_offered_ = false;
  trace_.End(kOwnTrack);
  round_.GiveTotals(protocol::ItemsOf<double>(payload));
  return absl::OkStatus();
}

bool PserverMachine::HasWork() const {
  return !outcome() && !saves_.is_halted && (may_advance_ || round_.HasWork());
}

void PserverMachine::Work() {
  may_advance_ = false;
  if (saves_.is_halted) return;
  // Async trainers leave quietly when they lose a pserver, so pserver 0 must see that for itself.
  if (!start_.is_done ||
      (index_ == 0 && links_all_pservers() && met_.size() + 1 < map_.pservers.size()))
    return;
  if (stepping_.empty()) {
    if (store_ != nullptr) AdvanceSaves();
    ReleaseDueTrainers();
    SettleMeeting();
    if (left_ == map_.trainers && HasSavedLast()) {
      if (!saves_.failure.ok()) return Fail(saves_.failure);
      return unfinished_.ok() ? Succeed() : Fail(unfinished_);
    }
    BeginStepIfReady();
    if (stepping_.empty()) return;
    trace_.Begin(kOwnTrack, "step", steps_ + 1);
  }
  if (round_.HasWork()) {
    trace_.Begin(kOwnTrack, "update", steps_ + 1);
    const absl::Status status = round_.Work([&](int block, int64_t begin, int64_t end) {
      if (map_.mode == Mode::kAsync) return;
      for (Seat* seat : stepping_) seat->SendValues(block, begin, end, To(*seat->peer));
    });
    trace_.End(kOwnTrack);
    if (absl::IsAborted(status) && saves_.taken > 0) return HaltAndFailAfterSave(status);
    if (!status.ok()) return FailByItself(status);
  }
  if (round_.state() == Round::State::kNeedsTotals) ExchangeTotals();
  const auto is_closed = [](const Seat* seat) { return seat->state == Seat::State::kClosed; };
  if (round_.state() != Round::State::kIdle || !std::ranges::all_of(stepping_, is_closed)) return;
  StopIfATableIsFull();
  if (!outcome()) EndStep();
}

void PserverMachine::BeginStepIfReady() {
  if (map_.mode == Mode::kAsync) {
    CommitPreparedSteps();
    if (committed_.empty() || IsHeld(*committed_.front())) return;
    stepping_.push_back(committed_.front());
    committed_.erase(committed_.begin());
  } else if (opened_ + finished_ == map_.trainers) {
    for (Seat& seat : seats_) {
      if (!seat.is_stepping()) continue;
      if (IsHeld(seat)) return stepping_.clear();
      stepping_.push_back(&seat);
    }
  }
  shard_.SetStepNumber(steps_ + 1);
  parts_.clear();
  for (const Seat* seat : stepping_) {
    if (seat->contribution().samples == 0) continue;
    if (parts_.empty() && !seat->has_scalars()) return stepping_.clear();
    parts_.push_back(&seat->contribution());
  }
  if (!parts_.empty()) round_.Begin(parts_);
}

void PserverMachine::ExchangeTotals() {
  const int64_t stage = round_.stage().number;
  const Header header = {.index = static_cast<int32_t>(stage), .step = steps_ + 1};
  const auto send = [&](Peer& peer, Kind kind, Bytes payload) {
    Header record = header;
    record.kind = kind;
    To(peer).Add(record, payload);
  };
  if (!totals_offered_ && (index_ == 0 || pservers_.contains(0))) {
    totals_offered_ = true;
    trace_.Begin(kOwnTrack, "exchange totals", steps_ + 1);
    partial_totals_.clear();
    for (const update::Total& total : round_.stage().totals) {
      partial_totals_.push_back({total.id, round_.sum(total)});
    }
    if (index_ != 0) {
      return send(*pservers_[0], Kind::kPartialTotals, std::as_bytes(std::span(partial_totals_)));
    }
    BLOCKMAP_CHECK(desk_.Add(0, stage, partial_totals_).ok());
  }
  if (index_ != 0 || !desk_.IsComplete(stage)) return;
  totals_offered_ = false;
  trace_.End(kOwnTrack);
  desk_.Settle(stage, [&](int pserver, std::span<const double> values) {
    if (pserver == 0) return round_.GiveTotals(values);
    const auto peer = pservers_.find(pserver);
    if (peer != pservers_.end()) send(*peer->second, Kind::kTotals, std::as_bytes(values));
  });
}

void PserverMachine::EndStep() {
  trace_.EndStep(++steps_, map_);
  if (profile_ != nullptr) profile_->EndStep(std::ssize(stepping_));
  if (store_ != nullptr && index_ == 0) {
    WriteAmendment();
    const std::optional<int64_t> every = store_->options().every;
    saves_.is_wanted |= every && steps_ % *every == 0 && !IsSavePostponed();
    if (map_.mode == Mode::kSync) Announce();
  }
  const std::span<const double> rates = step_rates_.After(parts_);
  int64_t samples = 0;
  bool has_counts = true;
  for (Seat* seat : stepping_) {
    has_counts &= seat->counts_samples;
    ++seat->steps;
    --opened_;
    samples += seat->contribution().samples;
    seat->state = Seat::State::kDue;
    if (seat->peer == nullptr) Vacate(*seat);
    if (map_.mode == Mode::kSync) SendDone(*seat);
  }
  stepping_.clear();
  if (store_ != nullptr) AdvanceSaves();
  ReleaseDueTrainers();
  may_advance_ |= !committed_.empty() || !prepared_.empty();
  SettleMeeting();
  trainer_totals_.clear();
  for (const Seat& seat : seats_) trainer_totals_.push_back(seat.totals());
  step_log_.Record({.step = steps_,
                    .seconds = std::chrono::duration<double>(now() - last_step_end_).count(),
                    .samples = has_counts ? std::optional(samples) : std::nullopt,
                    .learning_rates = rates,
                    .trainers = trainer_totals_,
                    .device_memory = shard_.device().peaks()});
  waiting_since_ = last_step_end_ = now();
}

int64_t PserverMachine::SlowestSteps() const {
  int64_t slowest = std::numeric_limits<int64_t>::max();
  for (const Seat& seat : seats_) {
    // One that a save holds back cannot catch up.
    if (!seat.finished && !seat.away_since && !AwaitsSave(seat))
      slowest = std::min(slowest, seat.steps);
  }
  return slowest;
}

void PserverMachine::ReleaseDueTrainers() {
  const int64_t slowest = SlowestSteps();
  for (Seat& seat : seats_) {
    if (seat.state != Seat::State::kDue) continue;
    if (seat.wish == Seat::Wish::kLeaveToWrite) {
      if (IsHeld(seat)) continue;
      saves_.saved_step.reset();
      saves_.amendable.clear();
      SendDone(seat);
      continue;
    }
    if (seat.wish == Seat::Wish::kWrittenCheckpoint) {
      const bool is_unsettled = index_ == 0 && saves_.ordered > saves_.settled;
      if (AwaitsSave(seat) || is_unsettled) continue;
      if (!saves_.failure.ok()) {
        To(*seat.peer).Add({Kind::kSaved}, protocol::BytesOf(saves_.failure.message()));
      }
      SendDone(seat);
      continue;
    }
    const bool is_paced = staleness_ && !seat.is_new && seat.wish == Seat::Wish::kNone;
    if (seat.finished ? finished_ < map_.trainers
                      : is_paced && seat.steps - slowest > *staleness_) {
      continue;
    }
    if (seat.is_new && index_ == 0) SendKeptState(seat);
    for (int block = 0; block < std::ssize(shard_.arena().blocks); ++block) {
      seat.SendValues(block, 0, shard_.arena().blocks[block].block->size_elements, To(*seat.peer));
    }
    SendDone(seat);
  }
}

void PserverMachine::SendDone(Seat& seat) {
  To(*seat.peer)
      .Add({.kind = Kind::kDone,
            .index = static_cast<int32_t>(OriginOfValues()),
            .step = seat.steps,
            .offset = protocol::ToField(shard_.rate()),
            .size = SaveToTell(seat)});
  seat.state = Seat::State::kIdle;
  seat.is_new = false;
  seat.wish = Seat::Wish::kNone;
  seat.free_since = now();
}

}  // namespace blockmap::server
