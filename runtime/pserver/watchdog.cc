#include "runtime/pserver/watchdog.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "runtime/job/options.h"
#include "runtime/wire/text.h"

namespace blockmap::pserver {
namespace {

using server::TrainerSlot;

wire::Wait WaitFor(wire::Wait::Reason reason, std::span<const int> indexes = {}) {
  wire::Wait wait;
  wait.set_reason(reason);
  wait.mutable_indexes()->Add(indexes.begin(), indexes.end());
  return wait;
}

}  // namespace

Watchdog::Watchdog(int index, const BlockMap& map, connection::Node& node, server::Server& server,
                   const coordinator::Coordinator* coordinator)
    : index_(index),
      map_(map),
      node_(node),
      server_(server),
      coordinator_(coordinator),
      takes_steps_(PserversThatTakeSteps(map)[index]) {}

absl::Status Watchdog::OnPing(const Connection& connection, const wire::Control& message) {
  const wire::Ping& ping = message.ping();
  if (server_.is_suspended()) return absl::OkStatus();
  if (!wire::IsValid(ping.wait(), map_)) return wire::Unexpected(message);
  if (connection.state() == Connection::State::kGuest) {
    if (ping.wait().reason() != wire::Wait::PSERVERS) return absl::OkStatus();
    unreached_ = absl::StrCat("; ", connection.name(), " had no answer from ",
                              wire::Describe(ping.wait(), map_));
  } else if (ping.is_saving() && connection.peer()->role == ProcessId::Role::kPserver) {
    last_news_of_save_ = node_.now();
  }
  return absl::OkStatus();
}

bool Watchdog::IsInAllReduce(int rank) const {
  return coordinator_ != nullptr && coordinator_->collectives().IsWaiting(rank);
}

bool Watchdog::is_writing() const {
  return server_.saves().is_writing() || (coordinator_ != nullptr && coordinator_->is_writing());
}

Duration Watchdog::waited() const {
  const Duration last_all_reduce =
      coordinator_ != nullptr ? coordinator_->collectives().last_end() : Duration();
  return node_.now() - std::max({server_.last_progress(), last_all_reduce, last_news_of_save_});
}

void Watchdog::AddAwaitedTrainers(wire::Wait& wait) const {
  const server::TrainerTable& trainers = server_.trainers();
  const bool has_no_steps_left = trainers.all_have_finished() || !takes_steps_;
  // If some are kept back, it is only the slowest that they wait for.
  std::optional<server::StepPolicy::Pace> pace;
  if (std::ranges::any_of(trainers.slots(), &TrainerSlot::is_paced)) pace = server_.pace();
  const auto is_awaited = [&](const TrainerSlot& slot) {
    if (has_no_steps_left) {
      return trainers.all_have_joined() ? slot.phase != TrainerSlot::Phase::kLeft
                                        : !slot.has_joined();
    }
    return !slot.is_finished && slot.phase != TrainerSlot::Phase::kClosed &&
           !IsInAllReduce(slot.rank) && (!pace || slot.steps == pace->slowest_steps);
  };
  for (const TrainerSlot& slot : trainers.slots()) {
    if (is_awaited(slot)) wait.add_indexes(slot.rank);
  }
}

wire::Wait Watchdog::Awaited() const {
  const server::ShardSaves& saves = server_.saves();
  if (!server_.is_serving()) {
    return absent_pserver_ ? WaitFor(wire::Wait::PSERVERS, {&*absent_pserver_, 1})
                           : WaitFor(wire::Wait::LOADING);
  }
  if (is_writing() && saves.is_paused()) return WaitFor(wire::Wait::CHECKPOINT);
  wire::Wait trainers = WaitFor(wire::Wait::TRAINERS);
  AddAwaitedTrainers(trainers);
  if (!trainers.indexes().empty()) return trainers;
  if (server_.is_between_steps() &&
      std::ranges::any_of(server_.trainers().slots(),
                          [&](const TrainerSlot& slot) { return saves.Holds(slot); })) {
    return WaitFor(wire::Wait::CHECKPOINT);
  }
  if (!server_.awaits_totals()) return {};
  return WaitFor(coordinator_ != nullptr ? wire::Wait::PARTIAL_TOTALS : wire::Wait::TOTALS);
}

void Watchdog::FillPing(const Connection& connection, wire::Ping& ping) const {
  if (is_writing()) {
    ping.set_is_saving(true);
    return ping.mutable_wait()->set_reason(wire::Wait::CHECKPOINT);
  }
  if (connection.peer()->role == ProcessId::Role::kPserver) return;
  // If a trainer that has postponed stops stepping, it is this pserver that times out.
  if (coordinator_ != nullptr && coordinator_->schedule().is_postponed()) {
    ping.set_is_saving(true);
    ping.mutable_wait()->set_reason(wire::Wait::SAVE_POINT);
    for (int rank = 0; rank < map_.trainers; ++rank) {
      if (coordinator_->schedule().IsPostponing(rank)) ping.mutable_wait()->add_indexes(rank);
    }
    return;
  }
  const TrainerSlot& slot = server_.trainers()[connection.peer()->index];
  const bool is_kept_waiting = IsInAllReduce(slot.rank) ||
                               slot.phase == TrainerSlot::Phase::kClosed ||
                               slot.phase == TrainerSlot::Phase::kAwaitsValues ||
                               slot.phase == TrainerSlot::Phase::kAwaitsWrite;
  if (is_kept_waiting && waited() >= connection.heartbeat().period() / 2) {
    *ping.mutable_wait() = Awaited();
  }
}

std::string Watchdog::StatusLine() const {
  std::string stage = absl::StrCat("step ", server_.steps() + 1);
  if (!takes_steps_) stage = "idle, with no block";
  if (server_.trainers().all_have_finished()) {
    stage = absl::StrCat("done after ", Counted(server_.steps(), "step"));
  }
  if (!server_.is_serving()) stage = "starting";
  const std::string awaited = wire::Describe(Awaited(), map_);
  if (awaited.empty()) return absl::StrCat(stage, ": updating");
  return absl::StrCat(stage, ": waiting ", wire::SecondsText(waited()), " for ", awaited);
}

void Watchdog::CheckAbsences(bool is_dismissed) {
  const Duration timeout = node_.options().connect_timeout;
  const bool is_overdue = node_.now() >= timeout;
  if (!is_overdue && !is_dismissed) return;
  const wire::Wait absent = is_overdue && absent_pserver_
                                ? WaitFor(wire::Wait::PSERVERS, {&*absent_pserver_, 1})
                                : WaitFor(wire::Wait::TRAINERS, server_.trainers().NeverJoined());
  if (absent.indexes().empty()) {
    return server_.trainers().GiveUpOnAbsent(is_dismissed, server_.saves().is_enabled());
  }
  node_.Fail(wire::TimedOut(
      absent,
      absl::StrCat(wire::Describe(absent, map_), " did not join pserver ", index_,
                   is_overdue ? " within " + wire::SecondsText(timeout) : " before it exited",
                   unreached_, node_.obstacle())));
}

void Watchdog::CheckStepTimeout() {
  const std::optional<Duration> timeout = node_.options().step_timeout;
  const server::TrainerTable& trainers = server_.trainers();
  if (!timeout || waited() < *timeout || !trainers.all_have_joined() ||
      trainers.all_have_finished() || !server_.is_serving() || is_writing()) {
    return;
  }
  const wire::Wait wait = Awaited();
  if (wait.reason() == wire::Wait::NOTHING || wait.reason() == wire::Wait::CHECKPOINT) return;
  node_.Fail(wire::TimedOut(
      wait, absl::StrCat("step ", server_.steps() + 1, " timed out: pserver ", index_, " waited ",
                         wire::SecondsText(waited()), " for ", wire::Describe(wait, map_))));
}

void Watchdog::Tick(bool is_dismissed) {
  CheckAbsences(is_dismissed);
  if (node_.outcome() || (!takes_steps_ && server_.trainers().all_have_joined())) return;
  CheckStepTimeout();
  if (node_.outcome() || std::min(waited(), node_.now() - last_report_) < node_.report_period()) {
    return;
  }
  last_report_ = node_.now();
  node_.reporter().Waiting(StatusLine());
}

}  // namespace blockmap::pserver
