#include "runtime/server/server.h"

#include <algorithm>
#include <limits>

#include "base/status.h"
#include "runtime/connection/epochs.h"
#include "runtime/job/options.h"
#include "runtime/wire/text.h"

namespace blockmap::server {
namespace {

wire::TrainerStatus::Phase ReportedPhase(const TrainerSlot& slot) {
  if (!slot.has_joined()) return wire::TrainerStatus::ABSENT;
  if (slot.is_stepping()) return wire::TrainerStatus::STEPPING;
  if (slot.phase == TrainerSlot::Phase::kAwaitsWrite) return wire::TrainerStatus::AWAITS_WRITE;
  return slot.is_paced ? wire::TrainerStatus::PACED : wire::TrainerStatus::PRESENT;
}

}  // namespace

Server::Server(const ServerSettings& settings, connection::Node& node, update::Shard& shard,
               PserverLog& log, Trace& trace)
    : settings_(settings),
      host_{settings.index, node, shard, trace, settings.profile, settings.is_resilient},
      loader_(host_, scheduler_, settings.files, settings.background, settings.awaits_start),
      saves_(host_, trainers_, settings.files, settings.background),
      policy_(shard.map().mode == Mode::kSync
                  ? MakeSyncSteps(host_, trainers_, saves_)
                  : MakeAsyncSteps(host_, trainers_, saves_, settings.staleness)),
      updater_(host_, scheduler_, settings.slice_elements,
               [this](int block, int64_t begin, int64_t end) {
                 if (host_.map().mode == Mode::kAsync) return;
                 for (TrainerSlot* slot : stepping_) values_.SendRange(*slot, block, begin, end);
               }),
      frames_(host_, trainers_, scheduler_, *policy_, updater_, requests_, saves_.is_enabled()),
      log_(host_, trainers_, scheduler_, log),
      takes_steps_(PserversThatTakeSteps(shard.map())[settings.index]),
      state_(settings.is_filled ? State::kSuspended : State::kInEpoch),
      has_counts_(!settings.is_filled) {
  if (settings.has_init_file) values_.set_origin(wire::Done::INIT_FILE);
  values_.set_rate(settings.files == nullptr ? shard.rate()
                                             : std::numeric_limits<double>::quiet_NaN());
}

absl::Status Server::OnCoordinatorMessage(const wire::Control& message) {
  if (message.has_load()) return loader_.Load(message);
  if (message.has_start()) return is_suspended() ? Resume(message) : Start(message);
  if (!loader_.has_started()) return wire::Unexpected(message);
  switch (message.body_case()) {
    case wire::Control::kSaveShard:
      return saves_.TakeOrder(message);
    case wire::Control::kCancelSave:
      return saves_.TakeCancellation(message);
    case wire::Control::kCommit:
    case wire::Control::kDiscard:
    case wire::Control::kStepCommitted:
      return policy_->OnDecision(message);
    case wire::Control::kTotals:
      return updater_.TakeTotals(message);
    default:
      return wire::Unexpected(message);
  }
}

absl::Status Server::Start(const wire::Control& message) {
  ASSIGN_OR_RETURN(const checkpoint::JobRecord job, loader_.Start(message));
  steps_ = job.step;
  for (int rank = 0; rank < std::ssize(job.trainers); ++rank) {
    trainers_[rank].steps = job.trainers[rank].steps;
    trainers_.NoteChange(trainers_[rank]);
  }
  if (loader_.is_from_checkpoint()) {
    values_.set_origin(loader_.is_of_changed_model() ? wire::Done::CHANGED_MODEL
                                                     : wire::Done::TRAINING);
  }
  values_.set_rate(host_.shard.rate());
  NoteProgress();
  return absl::OkStatus();
}

std::span<TrainerSlot* const> Server::CommittedSlots() const {
  const StepPolicy::Prepared* const prepared = policy_->prepared();
  return prepared != nullptr && prepared->is_committed ? prepared->slots : stepping_;
}

void Server::Suspend() {
  state_ = State::kSuspended;
  hold_ = Hold::kNone;
  host_.coordinator = nullptr;
  const StepPolicy::Prepared* const prepared = policy_->prepared();
  trainers_.Suspend(prepared != nullptr && stepping_.empty() ? prepared->slots : stepping_);
  saves_.Abandon();
  source_.Close();
}

void Server::Describe(wire::Standing& standing) const {
  const std::span<TrainerSlot* const> committed = CommittedSlots();
  standing.set_takes_steps(takes_steps_);
  standing.set_is_applying(!committed.empty());
  standing.set_steps(steps_ + (committed.empty() ? 0 : 1));
  for (const TrainerSlot& slot : trainers_.slots()) standing.add_trainer_steps(slot.steps);
  for (const TrainerSlot* slot : committed) standing.set_trainer_steps(slot->rank, slot->steps + 1);
  const StepPolicy::Prepared* const prepared = policy_->prepared();
  if (prepared == nullptr || prepared->is_committed) return;
  for (const TrainerSlot* slot : prepared->slots) standing.add_prepared_ranks(slot->rank);
}

absl::Status Server::Resume(const wire::Control& message) {
  const wire::Epoch& epoch = message.start().epoch();
  if (state_ != State::kSuspended) return wire::Unexpected(message);
  state_ = State::kResuming;
  host_.roster = connection::RosterOf(epoch);
  if (!std::exchange(has_counts_, true) || !takes_steps_) {
    steps_ = epoch.step();
    for (TrainerSlot& slot : trainers_.slots()) slot.steps = epoch.trainer_steps(slot.rank);
    values_.set_origin(wire::Done::TRAINING);
    values_.set_rate(host_.shard.rate());
  }
  if (StepPolicy::Prepared* const prepared = policy_->prepared();
      prepared != nullptr && !prepared->is_committed && !prepared->slots.empty()) {
    prepared->is_committed = epoch.step() > steps_;
    for (TrainerSlot* slot : prepared->slots) {
      if (!prepared->is_committed) trainers_.Vacate(*slot);
    }
    if (!prepared->is_committed) prepared->slots.clear();
  }
  if (steps_ + (CommittedSlots().empty() ? 0 : 1) != epoch.step()) {
    host_.node.Fail(RestartIsNeeded(absl::StrCat("pserver ", host_.index, " has applied ", steps_,
                                                 " steps, and the others ", epoch.step())));
    return absl::OkStatus();
  }
  if (epoch.ends_step()) updater_.RepeatPartialTotals(epoch.step());
  saves_.StartAfter(message.start().last_save());
  return absl::OkStatus();
}

bool Server::HasSettled(int64_t step) const {
  return (!takes_steps_ || steps_ == step) && !scheduler_.has_writes();
}

void Server::NoteProgress() {
  last_progress_ = host_.node.now();
  if (!has_stepped_) log_.RestartClock();
}

void Server::OnTrainerJoined(Connection& trainer, const wire::Join& join) {
  trainers_.Join(trainer, join);
  if (!has_stepped_) NoteProgress();
}

void Server::OnTrainerGone(Connection& trainer) {
  if (TrainerSlot* const abandoned = trainers_.OnGone(trainer)) policy_->OnAbandoned(*abandoned);
}

connection::Task* Server::TakeTask() {
  // The blocks are spoiled, and a trainer that read them might end the job during its last save.
  if (!updater_.failure().ok()) return nullptr;
  updater_.SubmitIfHasWork();
  return scheduler_.Take();
}

void Server::Advance() {
  if (trainers_.all_have_finished() && !std::exchange(has_seen_all_finish_, true)) NoteProgress();
  if (!updater_.failure().ok()) Halt(updater_.failure());
  TakeSteps();
  frames_.StartHeldLookups();
  // What is left of the last epoch may still write to a trainer's memory.
  if (state_ == State::kResuming && CommittedSlots().empty() && scheduler_.is_idle()) {
    state_ = State::kInEpoch;
    has_seen_all_finish_ = has_asked_to_stop_ = false;
    trainers_.Reopen();
    previews_.set_may_repeat(host_.is_resilient);
    NoteProgress();
    StopIfATableIsFull();
  }
  ReportTrainers();
}

void Server::TakeSteps() {
  while (is_serving() && !is_halted_ && (stepping_.empty() || EndStepIfApplied())) {
    if (!saves_.is_paused()) requests_.StartWrites();
    if (is_suspended()) {
      if (CommittedSlots().empty()) return;
    } else {
      if (!scheduler_.has_writes()) saves_.TakeShardIfDue();
      if (!is_holding()) ReleaseWaitingTrainers();
      previews_.StartIfDue();
    }
    policy_->TakeNextStep(stepping_);
    if (stepping_.empty()) return;
    previews_.set_may_repeat(false);
    host_.trace.Begin(kStepTrack, "step", steps_ + 1);
    updater_.Begin(steps_ + 1, stepping_);
  }
}

// Steps go on while a checkpoint is written, and it may be the last good one that there will be. So
// after a value that is not finite, the coordinator ends the job once that save is settled.
void Server::Halt(const absl::Status& failure) {
  if (std::exchange(is_halted_, true)) return;
  if (!absl::IsAborted(failure) || saves_.last_taken() == 0 || host_.coordinator == nullptr ||
      is_suspended()) {
    return host_.Fail(failure);
  }
  const wire::Message message;
  message->mutable_update_failed()->set_reason(wire::Shortened(failure.message()));
  message->mutable_update_failed()->set_save(saves_.last_taken());
  host_.TellCoordinator(*message);
}

void Server::StopIfATableIsFull() {
  for (const update::HashedBlock* table : host_.shard.hashed_blocks()) {
    if (table->shortage().ok() || std::exchange(has_asked_to_stop_, true)) continue;
    if (!saves_.is_enabled()) return host_.Fail(table->shortage());
    saves_.AskForSave(true,
                      absl::StrCat("pserver ", host_.index, ": ", table->shortage().message()));
  }
}

bool Server::EndStepIfApplied() {
  const auto is_closed = [](const TrainerSlot* slot) {
    return slot->phase == TrainerSlot::Phase::kClosed;
  };
  if (!updater_.is_done() || scheduler_.has_writes() ||
      !std::ranges::all_of(stepping_, is_closed)) {
    return false;
  }
  StopIfATableIsFull();
  if (host_.node.outcome()) return false;
  host_.trace.EndStep(++steps_, host_.map());
  has_stepped_ = true;
  NoteProgress();
  values_.set_origin(wire::Done::TRAINING);
  if (updater_.first_rate()) values_.set_rate(*updater_.first_rate());
  values_.set_total(updater_.first_total());
  if (hold_ == Hold::kWanted) hold_ = Hold::kHolding;
  if (host_.has_coordinator() && !is_suspended()) {
    const wire::Message message;
    message->mutable_step_applied()->set_step(steps_);
    host_.TellCoordinator(*message);
  }
  for (TrainerSlot* slot : stepping_) {
    ++slot->steps;
    if (host_.map().mode == Mode::kSync && !is_holding() && !is_suspended()) {
      values_.SendDone(*slot);
    } else {
      slot->has_just_stepped = true;
      trainers_.SetPhase(*slot, TrainerSlot::Phase::kAwaitsValues);
    }
  }
  log_.Record(steps_, stepping_, updater_.rates());
  for (TrainerSlot* slot : stepping_) {
    if (slot->connection == nullptr) trainers_.Vacate(*slot);
  }
  stepping_.clear();
  return true;
}

void Server::ReleaseWaitingTrainers() {
  if (trainers_.Count(TrainerSlot::Phase::kAwaitsValues) == 0 &&
      trainers_.Count(TrainerSlot::Phase::kAwaitsWrite) == 0) {
    return;
  }
  const std::optional<StepPolicy::Pace> pace = policy_->pace();
  for (TrainerSlot& slot : trainers_.slots()) {
    if (slot.phase == TrainerSlot::Phase::kAwaitsWrite && !saves_.Holds(slot)) AllowWrite(slot);
    if (slot.phase != TrainerSlot::Phase::kAwaitsValues) continue;
    if (slot.has_just_stepped && pace && slot.steps - pace->slowest_steps > pace->staleness) {
      if (!std::exchange(slot.is_paced, true)) trainers_.NoteChange(slot);
    } else if (!slot.is_finished || trainers_.all_have_finished()) {
      values_.SendAll(slot);
    }
  }
}

void Server::AllowWrite(TrainerSlot& slot) {
  const wire::Message message;
  if (host_.has_coordinator()) {
    message->mutable_values_written()->set_rank(slot.rank);
    host_.TellCoordinator(*message);
  }
  message->mutable_reply();
  slot.connection->Send(*message, slot.open_request);
  trainers_.SetPhase(slot, TrainerSlot::Phase::kIdle);
}

void Server::ReportTrainers() {
  if (is_suspended()) return;
  trainers_.TakeChanges([this](const TrainerSlot& slot) {
    if (!host_.has_coordinator()) return;
    const wire::Message message;
    wire::TrainerStatus& status = *message->mutable_trainer_status();
    status.set_rank(slot.rank);
    status.set_phase(ReportedPhase(slot));
    status.set_steps(slot.steps);
    status.set_mark(slot.mark);
    status.set_dones(slot.dones);
    status.set_is_finished(slot.is_finished);
    status.set_has_no_samples((slot.is_stepping() || previews_.IsAhead(slot)) &&
                              slot.inbox->contribution().samples == 0);
    status.set_is_away(slot.away_since.has_value());
    host_.TellCoordinator(*message);
  });
}

}  // namespace blockmap::server
