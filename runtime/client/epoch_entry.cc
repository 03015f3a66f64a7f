#include "runtime/client/epoch_entry.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/map_json.h"
#include "runtime/connection/epochs.h"

namespace blockmap::client {
namespace {

// Callers hold pointers to the variables, so those stay where they are.
absl::Status TakeLayoutOf(BlockMap from, BlockMap& map) {
  if (from.model_fingerprint != map.model_fingerprint ||
      from.variables.size() != map.variables.size() ||
      from.persistables.size() != map.persistables.size()) {
    return absl::AbortedError("the pservers' new block map is of another model");
  }
  for (size_t index = 0; index < map.variables.size(); ++index) {
    map.variables[index].blocks = std::move(from.variables[index].blocks);
    map.variables[index].whole_reason = std::move(from.variables[index].whole_reason);
  }
  for (size_t index = 0; index < map.persistables.size(); ++index) {
    map.persistables[index].pserver = from.persistables[index].pserver;
    map.persistables[index].replicas = std::move(from.persistables[index].replicas);
  }
  map.fingerprint = std::move(from.fingerprint);
  map.pservers = std::move(from.pservers);
  map.pserver_memory_bytes = std::move(from.pserver_memory_bytes);
  map.lower_bound_elements = from.lower_bound_elements;
  map.lower_bound_traffic_bytes = from.lower_bound_traffic_bytes;
  map.programs.clear();
  return absl::OkStatus();
}

bool HaveCommonPserver(const wire::Epoch& one, const wire::Epoch& other) {
  for (int index = 0; index < std::min(one.is_present_size(), other.is_present_size()); ++index) {
    if (one.is_present(index) && other.is_present(index)) return true;
  }
  return false;
}

}  // namespace

absl::Status EpochEntry::Attach() {
  const Roster roster = connection::RosterOf(joining_.epoch());
  if (roster.size() != std::ssize(map_.pservers)) {
    return absl::AbortedError("the pservers' epoch does not fit their block map");
  }
  joining_.LearnFacts();
  parts_.links.Attach(roster, joining_.calls());
  parts_.requests.MakeRoomFor(roster.size());
  return parts_.parameters.OnNewEpoch();
}

void EpochEntry::Join() {
  const wire::Epoch& epoch = joining_.epoch();
  const bool has_layout = epoch.layout() == map_.fingerprint;
  if (const absl::Status status = has_layout ? Attach() : absl::OkStatus(); !status.ok()) {
    return node_.Fail(status);
  }
  state_ = State::kJoined;
  gets_values_ = has_layout && !parts_.steps.is_finished();
  steps_by_pserver_.assign(epoch.is_present_size(), 0);
  const wire::Message message;
  message->mutable_join()->set_wants_no_values(!gets_values_);
  message->mutable_join()->set_round(parts_.steps.round());
  for (int pserver = 0; pserver < epoch.is_present_size(); ++pserver) {
    if (epoch.is_present(pserver)) joining_.calls()[pserver].connection->Send(*message);
  }
  const Call& coordinator = joining_.calls()[epoch.coordinator()];
  awaits_notice_ = coordinator.welcome->keeps_checkpoints();
  parts_.links.set_depository(coordinator.connection);
  if (epoch.number() == wire::kFirstEpoch) return;
  wire::Handover& handover = *message->mutable_handover();
  handover.set_is_new(!has_started_);
  handover.set_is_finished(parts_.steps.is_finished());
  handover.set_is_torn(std::ranges::any_of(
      joined_, [&](const wire::Epoch& earlier) { return !HaveCommonPserver(earlier, epoch); }));
  joined_.push_back(epoch);
  if (has_started_) {
    parts_.checkpoints.HandOver(handover);
    parts_.points.Resend();
    parts_.broadcasts.Resend();
    parts_.reductions.Describe(handover);
  }
  parts_.links.Deposit(*message);
}

absl::Status EpochEntry::OnDone(int pserver, const wire::Done& done) {
  if (state_ != State::kJoined || std::exchange(joining_.calls()[pserver].has_sent_done, true)) {
    return BadInput("it sends a done out of turn");
  }
  steps_by_pserver_[pserver] = done.steps();
  parts_.parameters.NoteFigures(done);
  if (!has_started_ && pserver == joining_.epoch().coordinator()) {
    parts_.parameters.set_origin(done);
  }
  return absl::OkStatus();
}

void EpochEntry::OnNotice(int64_t save) {
  awaits_notice_ = false;
  notice_ = save;
}

bool EpochEntry::Advance() {
  if (state_ == State::kJoined && !awaits_notice_) {
    for (int pserver = 0; pserver < std::ssize(steps_by_pserver_); ++pserver) {
      if (joining_.Awaits(pserver)) return false;
    }
    const bool has_layout = joining_.epoch().layout() == map_.fingerprint;
    state_ = has_layout ? State::kHasLayout : State::kAwaitsLayout;
  }
  if (state_ != State::kHasLayout) return false;
  if (const absl::Status status = FindSteps(); !status.ok()) {
    node_.Fail(status);
    return false;
  }
  state_ = State::kInside;
  joined_.clear();
  wire::Epoch epoch = joining_.epoch();
  epoch.set_reason(reason_);
  joining_.OnInForce(epoch);
  if (epoch.number() > wire::kFirstEpoch) connection::ReportEpoch(epoch, map_, node_.reporter());
  GoOn();
  return true;
}

void EpochEntry::TakeNewLayout() {
  const auto take = [&]() -> absl::Status {
    const wire::Epoch& epoch = joining_.epoch();
    ASSIGN_OR_RETURN(BlockMap map,
                     ParseBlockMap(joining_.calls()[epoch.coordinator()].welcome->map()));
    if (map.fingerprint != epoch.layout()) return BadInput("it is not that of the epoch");
    RETURN_IF_ERROR(TakeLayoutOf(std::move(map), map_));
    buffers_.OnNewLayout();
    parts_.lookups.OnNewLayout();
    parts_.previews.Reset();
    return Attach();
  };
  if (const absl::Status status = take(); !status.ok()) {
    return node_.Fail(absl::AbortedError(
        absl::StrCat("cannot take up the job's new block map: ", status.message())));
  }
  state_ = State::kHasLayout;
}

absl::Status EpochEntry::FindSteps() {
  const PserverLinks& links = parts_.links;
  steps_ = steps_by_pserver_[links.coordinator()];
  for (int pserver = 0; pserver < links.size(); ++pserver) {
    if (!links[pserver].takes_steps || steps_by_pserver_[pserver] == steps_) continue;
    return absl::AbortedError(absl::StrCat("one pserver has ", Counted(steps_, "step"),
                                           " of trainer ", rank_, " and another ",
                                           steps_by_pserver_[pserver], "; start them all again"));
  }
  if (!has_started_) return absl::OkStatus();
  const Steps& own = parts_.steps;
  const bool is_open = own.is_in_step() && !own.is_previewing();
  const bool may_be_lost = is_open || (parts_.requests.awaits_any_done() && !own.is_finished());
  if (steps_ == own.step() ? !is_open : steps_ == own.step() - 1 && may_be_lost) {
    return absl::OkStatus();
  }
  return RestartIsNeeded(absl::StrCat("the pservers that are left have ", Counted(steps_, "step"),
                                      " of trainer ", rank_, ", which has taken ", own.step()));
}

void EpochEntry::GoOn() {
  using Answer = Requests::Answer;
  const Requests open = parts_.requests;
  parts_.requests.Reset(parts_.links.size());
  parts_.links.Open();
  Steps& steps = parts_.steps;
  parts_.checkpoints.Resend(open.Awaits(Answer::kLeaveToWrite), open.Awaits(Answer::kSaveResult));
  parts_.checkpoints.OnNotice(notice_, steps_);
  if (!std::exchange(has_started_, true)) {
    steps.StartAt(steps_);
    parts_.reductions.StartAt(first_point_.reductions());
    parts_.broadcasts.ForgetPast(first_point_);
    parts_.checkpoints.OnFirstValues();
  }
  if (steps.is_in_step() || steps_ < steps.step() || open.Awaits(Answer::kPreviewed)) {
    if (steps.is_previewing()) parts_.previews.Reset();
    steps.SendBegin();
    parts_.gradients.Resend();
    if (!steps.is_in_step()) steps.SendEnd();
  } else if (steps.is_finished()) {
    steps.SendFinish(open.awaits_any_done());
  } else if (open.awaits_any_done()) {
    gets_values_ ? parts_.parameters.OnComplete() : steps.SendRefresh();
  }
  if (open.Awaits(Answer::kRows)) parts_.lookups.Resend();
  if (open.Awaits(Answer::kReply)) parts_.store.Send();
  if (open.Awaits(Answer::kAllReduceResult)) parts_.reductions.Send();
  if (open.Awaits(Answer::kRelease)) parts_.AskToLeave();
}

void EpochEntry::Break() {
  state_ = State::kOutside;
  parts_.links.Detach();
  if (!has_started_) parts_.checkpoints.ForgetRestoredState();
}

}  // namespace blockmap::client
