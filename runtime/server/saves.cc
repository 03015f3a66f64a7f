// How a checkpoint comes to hold one moment of the job. Pserver 0 announces a save in its Done
// records. Each trainer then sends a Mark to every pserver, between two of its steps. A pserver
// puts off the steps that follow a Mark. Pserver 0 orders the save once it has all Marks, and each
// takes its shard once it has the order and all Marks too. So every shard holds the same pushes, in
// async mode too. Until the order, pserver 0 may cancel the save and announce another.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/server/pserver_machine.h"

namespace blockmap::server {

using protocol::Bytes;
using protocol::Kind;

namespace {

constexpr size_t kMaxResultBytes = 4096;

}  // namespace

void PserverMachine::SendResult(Header header, const absl::Status& result) {
  header.index = static_cast<int32_t>(result.code());
  if (!pservers_.contains(0)) return;
  To(*pservers_[0]).Add(header, protocol::BytesOf(result.message().substr(0, kMaxResultBytes)));
}

absl::Status PserverMachine::ResultIn(const Header& header, Bytes payload) {
  return {static_cast<absl::StatusCode>(std::clamp(header.index, 0, 16)),
          protocol::TextOf(payload)};
}

void PserverMachine::StopIfATableIsFull() {
  for (const update::HashedBlock* table : shard_.hashed_blocks()) {
    if (table->shortage().ok() || !saves_.stop_reason.empty()) continue;
    if (store_ == nullptr) return FailByItself(table->shortage());
    AskForSave(true, absl::StrCat("pserver ", index_, ": ", table->shortage().message()));
  }
}

void PserverMachine::AskForSave(bool and_stop, const std::string& reason) {
  if (finished_ == map_.trainers) return;  // The last save is coming anyway.
  if (saves_.stop_reason.empty()) saves_.stop_reason = reason;
  if (index_ != 0 && pservers_.contains(0) && start_.is_done) {
    return To(*pservers_[0])
        .Add({.kind = Kind::kAskSave, .size = and_stop ? 1 : 0},
             protocol::BytesOf(absl::string_view(reason).substr(0, kMaxResultBytes)));
  }
  // Processes that have yet to start could keep it waiting, and there is nothing to lose.
  if (and_stop && reason.empty() && (index_ != 0 || steps_ == start_.step)) {
    return Fail(absl::CancelledError("the job was told to stop before it had taken a step"));
  }
  // A table that is full would go on growing while the save is put off.
  for (const Seat& seat : seats_) {
    if (!reason.empty() && seat.has_joined() && !seat.finished && seat.peer != nullptr) {
      To(*seat.peer).Add({Kind::kUrgeSave});
    }
  }
  saves_.is_wanted = may_advance_ = true;
  saves_.stop_is_wanted |= and_stop;
}

absl::Status PserverMachine::OnStateRecord(Seat& seat, const Header& header) {
  ASSIGN_OR_RETURN(TensorFile state, TensorFile::FromBytes(std::exchange(seat.arriving_state, {}),
                                                           state_limits_.header_bytes));
  may_advance_ = true;
  if (header.index == protocol::kFrozenState) {
    saves_.frozen = std::move(state);
    saves_.saved_step.reset();
    return absl::OkStatus();
  }
  if (header.offset < 0 || header.offset > protocol::kMaxSamples) return Unexpected(header);
  if (header.offset != seat.position || !std::ranges::equal(state.bytes(), seat.kept.bytes())) {
    saves_.saved_step.reset();
    saves_.is_amended = true;
  }
  seat.is_postponing = false;
  seat.kept = std::move(state);
  seat.position = header.offset;
  return absl::OkStatus();
}

void PserverMachine::SendKeptState(Seat& seat) {
  if (const Bytes frozen = saves_.frozen.bytes(); !frozen.empty()) {
    To(*seat.peer).Add({.kind = Kind::kState, .index = protocol::kFrozenState}, frozen);
  }
  if (seat.kept.bytes().empty()) return;
  To(*seat.peer)
      .Add({.kind = Kind::kState, .index = protocol::kOwnState, .offset = seat.position},
           seat.kept.bytes());
}

// A trainer that joins late first learns of the last save that it is not part of.
int64_t PserverMachine::SaveToTell(const Seat& seat) const {
  const bool may_hear = !seat.is_new && seat.steps >= saves_.least_trainer_steps;
  return may_hear && IsSavePending() ? saves_.announced : saves_.ordered;
}

bool PserverMachine::AwaitsSave(const Seat& seat) const {
  // A later save may be cancelled before this pserver has taken the one that is ordered.
  if (saves_.ordered > saves_.taken && seat.mark >= saves_.ordered) return true;
  return seat.mark > std::max(saves_.taken, saves_.cancelled);
}

bool PserverMachine::IsHeld(const Seat& seat) const { return saves_.is_paused || AwaitsSave(seat); }

bool PserverMachine::IsSavePending() const {
  return saves_.announced > std::max(saves_.ordered, saves_.cancelled);
}

bool PserverMachine::IsSavePostponed() const {
  return map_.mode == Mode::kAsync && IsSavePending() &&
         std::ranges::any_of(seats_, &Seat::is_postponing);
}

bool PserverMachine::AllHaveMarked(int64_t save) const {
  return std::ranges::all_of(seats_, [&](const Seat& seat) {
    return !seat.has_joined() || seat.finished || seat.mark >= save;
  });
}

void PserverMachine::Announce() {
  const Seat& first = seats_.front();
  const bool has_frozen = !saves_.frozen.bytes().empty() || first.finished || !has_frozen_tensors_;
  if (!saves_.is_wanted || IsSavePending() || !has_frozen) return;
  saves_.is_wanted = false;
  ++saves_.announced;
  saves_.announced_is_last = finished_ == map_.trainers;
  if (!staleness_) return;
  // A trainer that waits for slower ones can send no Mark, so those first catch up with it: unless
  // they came late, and are further behind than the staleness.
  int64_t fastest = 0;
  for (const Seat& seat : seats_) fastest = std::max(fastest, seat.finished ? 0 : seat.steps);
  const int64_t slowest = std::min(SlowestSteps(), fastest);
  saves_.least_trainer_steps = slowest + std::min(*staleness_, fastest - slowest) + 1;
}

void PserverMachine::CancelSave() {
  saves_.cancelled = saves_.announced;
  saves_.is_wanted = may_advance_ = true;
  for (const auto& each : pservers_) {
    To(*each.second).Add({.kind = Kind::kCancelSave, .size = saves_.cancelled});
  }
}

absl::Status PserverMachine::OnPostpone(Seat& seat, const Header& header) {
  if (index_ != 0 || header.size <= seat.mark || header.size > saves_.announced) {
    return Unexpected(header);
  }
  seat.is_postponing = true;
  // Sync trainers take no step without each other, so none can wait for this one.
  // An async one must not get further ahead of those that wait than the staleness allows.
  const auto is_left_behind = [&](const Seat& other) {
    return staleness_ && AwaitsSave(other) && seat.steps - other.steps >= *staleness_;
  };
  const bool can_wait = map_.mode == Mode::kAsync && std::ranges::none_of(seats_, is_left_behind);
  if (!can_wait && header.size == saves_.announced && IsSavePending()) CancelSave();
  return absl::OkStatus();
}

void PserverMachine::UnblockMeeting() {
  if (!IsSavePending()) return;
  bool is_step_held = false;
  bool is_write_held = false;
  for (const Seat& seat : seats_) {
    is_step_held |= AwaitsSave(seat) && seat.is_stepping() && map_.mode == Mode::kAsync;
    is_write_held |= AwaitsSave(seat) && seat.wish == Seat::Wish::kLeaveToWrite;
  }
  for (Seat& seat : seats_) {
    if (!seat.meeting || AwaitsSave(seat)) continue;
    if (is_write_held || (is_step_held && seat.is_postponing)) return CancelSave();
    if (!is_step_held) continue;
    // It answers the save before the step without samples that it is told to take.
    seat.meeting.reset();
    To(*seat.peer)
        .Add({.kind = Kind::kReduced,
              .index = protocol::kOthersAreStepping,
              .size = saves_.announced});
  }
}

// All trainers are between steps and hear of the save together, so it can hold just this moment.
bool PserverMachine::AnnounceAtMeeting() {
  if (IsSavePending() && AllHaveMarked(saves_.announced)) return !saves_.is_wanted;
  if (IsSavePending()) CancelSave();
  Announce();
  saves_.least_trainer_steps = 0;
  return true;
}

void PserverMachine::AdvanceSaves() {
  const bool is_quiet = !IsSavePending() && saves_.ordered == saves_.settled;
  if (index_ == 0 && finished_ == map_.trainers && is_quiet &&
      !std::exchange(saves_.has_ended, true)) {
    saves_.is_wanted = saves_.saved_step != steps_ && store_->can_save().ok() &&
                       (steps_ > 0 || !store_->options().only_if_trained);
  }
  // Sync trainers must all hear of a save after the same step, so EndStep announces theirs. One
  // that has postponed and waits in an AllReduce could not answer before that ends.
  const auto cannot_answer = [](const Seat& seat) { return seat.meeting && seat.is_postponing; };
  const bool is_time = finished_ == map_.trainers ? saves_.has_ended
                                                  : map_.mode == Mode::kAsync &&
                                                        std::ranges::none_of(seats_, cannot_answer);
  if (index_ == 0 && is_time) Announce();
  if (IsSavePending() && saves_.ordered == saves_.settled && AllHaveMarked(saves_.announced)) {
    const Header order = {.kind = Kind::kSave,
                          .index = saves_.announced_is_last || saves_.stop_is_wanted ? 1 : 0,
                          .offset = store_->TokenFor(steps_),
                          .size = saves_.announced};
    for (const auto& each : pservers_) To(*each.second).Add(order);
    saves_.round.Open(std::ssize(map_.pservers));
    TakeOrder(order);
  }
  if (saves_.ordered > saves_.taken && AllHaveMarked(saves_.ordered)) TakeShard();
}

void PserverMachine::TakeOrder(const Header& order) {
  saves_.ordered = order.size;
  saves_.token = order.offset;
  saves_.ordered_is_last = order.index != 0;
  may_advance_ = true;
}

void PserverMachine::TakeShard() {
  saves_.taken = saves_.ordered;
  saves_.amendable.clear();
  saves_.is_amended = false;
  saves_.is_paused = saves_.is_writing = true;
  saves_.taken_at = now();
  saves_.saved_step = steps_;
  saves_.job = {.step = steps_, .frozen = saves_.frozen};
  for (const Seat& seat : seats_)
    saves_.job.trainers.push_back({seat.steps, seat.kept, seat.position});
  const auto release = [this] {
    if (!saves_.is_paused || saves_.ordered_is_last) return;
    saves_.is_paused = false;
    saves_.pause = now() - saves_.taken_at;
    may_advance_ = true;
  };
  errands_->Run([this, release, token = saves_.token, is_last = saves_.ordered_is_last] {
    const absl::Status status =
        Catching([&] { return store_->Save(token, is_last, [&] { errands_->Report(release); }); });
    errands_->Report([this, release, status] {
      if (outcome()) return;
      release();
      if (index_ == 0) return NoteSaved(0, status);
      saves_.is_writing = false;
      SendResult({Kind::kSaved}, status);
    });
  });
}

// At the end of a step, when every trainer has given the state that it began the step with.
void PserverMachine::WriteAmendment() {
  const std::filesystem::path checkpoint = std::exchange(saves_.amendable, {});
  if (checkpoint.empty() || !saves_.is_amended) return;
  std::vector<TensorFile> states;
  for (const Seat& seat : seats_) states.push_back(seat.kept);
  errands_->Run([this, checkpoint, states] { store_->Amend(checkpoint, states); });
}

void PserverMachine::NoteSaved(int pserver, const absl::Status& status) {
  if (!saves_.round.Add(pserver, status)) return;
  // A save that was urged may not be one to resume from, so it pushes no other out.
  errands_->Run([this, token = saves_.token, shards = saves_.round.failure(), job = saves_.job,
                 prunes = saves_.stop_reason.empty()] {
    const auto settle = [&] { return store_->Settle(token, shards, job, prunes); };
    errands_->Report([this, saved = Catching(settle)] { OnSettled(saved); });
  });
}

void PserverMachine::OnSettled(const absl::StatusOr<std::filesystem::path>& saved) {
  saves_.settled = saves_.ordered;
  saves_.is_writing = false;
  may_advance_ = true;
  const int64_t step = std::exchange(saves_.job, {}).step;
  saves_.failure = absl::OkStatus();
  if (saved.ok()) {
    if (saves_.saved_step == steps_ && map_.mode == Mode::kSync) saves_.amendable = *saved;
    const auto seconds = [](protocol::Duration time) {
      return absl::StrFormat("%.3f s", std::chrono::duration<double>(time).count());
    };
    log_(absl::StrCat("saved the checkpoint ", Quote(saved->string()), " in ",
                      seconds(now() - saves_.taken_at),
                      saves_.ordered_is_last ? "" : ", with a pause of " + seconds(saves_.pause)));
  } else {
    saves_.saved_step.reset();
    saves_.failure = absl::AbortedError(absl::StrCat("the checkpoint of step ", step,
                                                     " was not saved: ", saved.status().message()));
    log_(absl::StrCat("warning: ", saves_.failure.message()));
  }
  if (!saves_.update_failure.ok()) return Fail(saves_.update_failure);
  if (!saves_.ordered_is_last || finished_ == map_.trainers) return;
  if (!saves_.stop_reason.empty()) {
    return Fail(absl::ResourceExhaustedError(absl::StrCat(
        saves_.stop_reason, ". ",
        saved.ok() ? absl::StrCat("Step ", step, " is saved, and --resume goes on from there")
                   : absl::StrCat("Also, ", saves_.failure.message()))));
  }
  Fail(saved.ok()
           ? absl::CancelledError(absl::StrCat("the job was told to stop, and has saved step ",
                                               step, "; --resume goes on from there"))
           : saves_.failure);
}

// Steps go on while a checkpoint is written, and it may be the last good one that there will be.
void PserverMachine::HaltAndFailAfterSave(const absl::Status& status) {
  saves_.is_halted = true;
  if (index_ == 0) return FailOnceSettled(saves_.taken, status);
  if (!pservers_.contains(0)) return Fail(status);
  SendResult({.kind = Kind::kUpdateFailed, .size = saves_.taken}, status);
}

void PserverMachine::FailOnceSettled(int64_t save, const absl::Status& status) {
  if (save <= saves_.settled) return Fail(status);
  saves_.update_failure.Update(status);
}

absl::Status PserverMachine::OnSaveRecord(Peer& peer, const Header& header, Bytes payload) {
  if (!start_.is_done) return Unexpected(header);
  if (header.kind == Kind::kAskSave && index_ == 0) {
    AskForSave(header.size != 0, protocol::TextOf(payload));
  } else if (header.kind == Kind::kUpdateFailed && index_ == 0 && header.size <= saves_.ordered) {
    FailOnceSettled(header.size, absl::AbortedError(protocol::TextOf(payload)));
  } else if (header.kind == Kind::kSaved && index_ == 0 && saves_.round.Awaits(peer.index)) {
    NoteSaved(peer.index, ResultIn(header, payload));
  } else if (header.kind == Kind::kSave && index_ != 0 && !saves_.is_writing &&
             saves_.ordered == saves_.taken && header.size > saves_.taken) {
    TakeOrder(header);
  } else if (header.kind == Kind::kCancelSave && index_ != 0 && header.size > saves_.ordered) {
    saves_.cancelled = header.size;
    may_advance_ = true;
  } else {
    return Unexpected(header);
  }
  return absl::OkStatus();
}

bool PserverMachine::HasSavedLast() const {
  if (store_ == nullptr) return true;
  if (index_ != 0) return !pservers_.contains(0);  // Pserver 0 says Bye when it has.
  return saves_.has_ended && !saves_.is_wanted && !IsSavePending() &&
         saves_.ordered == saves_.settled;
}

}  // namespace blockmap::server
