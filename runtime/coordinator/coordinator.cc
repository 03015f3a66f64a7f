#include "runtime/coordinator/coordinator.h"

#include "runtime/connection/epochs.h"

namespace blockmap::coordinator {

Coordinator::Coordinator(const CoordinatorSettings& settings, const BlockMap& map,
                         connection::Node& node, Records& records)
    : node_(node),
      epoch_(settings.epoch),
      records_(records),
      folder_(settings.folder),
      has_started_(!settings.starts_servers),
      members_(map, connection::RosterOf(epoch_)),
      schedule_(members_, map.mode, settings.staleness),
      startup_(folder_ && epoch_.number() == wire::kFirstEpoch
                   ? std::make_unique<Startup>(node, members_, *folder_, *settings.background)
                   : nullptr),
      saves_(folder_ ? std::make_unique<Saves>(map, node, members_, schedule_, *folder_,
                                               *settings.background, records.states)
                     : nullptr),
      notices_(folder_ ? std::make_unique<SaveNotices>(members_, schedule_, *saves_) : nullptr),
      collectives_(node, members_, map.mode, schedule_, saves_.get(), notices_.get()),
      commits_(map, members_, schedule_),
      totals_(map, members_) {
  if (epoch_.number() > wire::kFirstEpoch) reunion_.emplace(epoch_, members_, records);
}

void Coordinator::Retire() {
  if (saves_ && has_started_) records_.saves = saves_->Record();
}

void Coordinator::OnTick() {
  if (saves_) saves_->OnTick();
}

void Coordinator::AddServer(int index, wire::Channel& channel) {
  members_.AddServer(index, channel);
  if (startup_) startup_->OnServerJoined(index);
}

void Coordinator::RemoveTrainer(int rank) {
  members_.RemoveTrainer(rank);
  schedule_.EndPostponement(rank);
  collectives_.OnGone(rank);
  if (notices_) notices_->OnGone(rank);
}

absl::Status Coordinator::OnServerMessage(int index, const wire::Control& message) {
  switch (message.body_case()) {
    case wire::Control::kTrainerStatus:
      return index == epoch_.coordinator() ? OnTrainerStatus(message) : wire::Unexpected(message);
    case wire::Control::kStepApplied:
      if (index != epoch_.coordinator()) return wire::Unexpected(message);
      if (saves_) saves_->OnStepApplied(message.step_applied().step());
      return absl::OkStatus();
    case wire::Control::kValuesWritten:
      if (!members_.IsRank(message.values_written().rank())) return wire::Unexpected(message);
      records_.points[message.values_written().rank()].Forget();
      if (saves_) saves_->OnValuesWritten();
      return absl::OkStatus();
    case wire::Control::kPrepared:
    case wire::Control::kWithdraw:
      return commits_.OnVote(index, message);
    case wire::Control::kStepPrepared:
      return commits_.OnStepPrepared(index, message);
    case wire::Control::kPartialTotals:
      return totals_.Add(index, message);
    default:
      return saves_ ? OnSaveMessage(index, message) : wire::Unexpected(message);
  }
}

absl::Status Coordinator::OnSaveMessage(int server, const wire::Control& message) {
  if (message.has_loaded() && startup_) return startup_->OnLoaded(server, message);
  if (message.has_shard_saved()) return saves_->OnShardSaved(server, message);
  if (message.has_update_failed()) return saves_->OnUpdateFailed(server, message);
  if (!message.has_ask_save()) return wire::Unexpected(message);
  saves_->OnAskSave(message.ask_save());
  return absl::OkStatus();
}

absl::Status Coordinator::OnTrainerStatus(const wire::Control& message) {
  const wire::TrainerStatus& status = message.trainer_status();
  if (!members_.IsRank(status.rank())) return wire::Unexpected(message);
  const Trainer& trainer = members_.trainers()[status.rank()];
  if (status.is_finished() || status.mark() != trainer.status.mark()) {
    schedule_.EndPostponement(trainer.rank);
  }
  members_.Update(status);
  if (!saves_) return absl::OkStatus();
  notices_->OnStatus(trainer.rank);
  if (status.phase() == wire::TrainerStatus::STEPPING && !folder_->can_save().ok()) {
    node_.Fail(folder_->can_save());
  } else if (status.mark() > schedule_.announced() && trainer.connection != nullptr) {
    node_.Reject(*trainer.connection, BadInput("it marks a save that was not announced"));
  }
  return absl::OkStatus();
}

bool Coordinator::IsFor(const wire::Control& message) {
  return message.has_state() || message.has_postpone_save() || message.has_await_save() ||
         message.has_all_reduce() || message.has_ask_save() || message.has_broadcast() ||
         message.has_handover() || message.has_leave();
}

absl::Status Coordinator::OnState(int rank, const Envelope& envelope) {
  const wire::TrainerState& state = envelope.message.state();
  if (!state.has_point()) {
    return saves_ ? saves_->OnState(rank, envelope) : wire::Unexpected(envelope.message);
  }
  if (envelope.attachment == nullptr) return wire::Unexpected(envelope.message);
  records_.points[rank].Add({state.point(), envelope.attachment});
  return absl::OkStatus();
}

absl::Status Coordinator::OnBroadcast(int rank, const Envelope& envelope) {
  const wire::Broadcast& broadcast = envelope.message.broadcast();
  if (broadcast.sender() != rank) return wire::Unexpected(envelope.message);
  records_.broadcasts.Add(broadcast, wire::PayloadOf(envelope.attachment));
  return has_started_ ? collectives_.OnBroadcast(members_.trainers()[rank], envelope)
                      : absl::OkStatus();
}

absl::Status Coordinator::OnTrainerMessage(int rank, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  const Trainer& trainer = members_.trainers()[rank];
  // A signal may make it ask at any time.
  if (message.has_ask_save() && saves_) {
    saves_->OnAskSave(message.ask_save());
    return absl::OkStatus();
  }
  if (message.has_handover() && reunion_) return reunion_->OnHandover(rank, message);
  if (message.has_leave() && trainer.status.is_finished()) {
    leaving_.insert(rank);
    return absl::OkStatus();
  }
  const bool is_training = trainer.status.dones() > 0 && !trainer.status.is_finished();
  const bool is_between_steps =
      is_training && trainer.status.phase() == wire::TrainerStatus::PRESENT;
  // In a later epoch these come from the trainer's Join on, wherever it is.
  if (is_between_steps || reunion_ || (is_training && message.state().has_point())) {
    if (message.has_state()) return OnState(rank, envelope);
    if (message.has_broadcast()) return OnBroadcast(rank, envelope);
  }
  if (message.has_all_reduce() &&
      (is_between_steps || (is_training && message.all_reduce().step() != 0))) {
    return collectives_.OnAllReduce(trainer, envelope);
  }
  if (!is_between_steps || !saves_ || !(message.has_postpone_save() || message.has_await_save())) {
    return wire::Unexpected(message);
  }
  if (message.has_postpone_save()) return schedule_.OnPostpone(trainer, message);
  notices_->OnAwaitSave(rank, envelope.request);
  return absl::OkStatus();
}

// Async trainers leave quietly when they lose a pserver, so the coordinator must be able to see
// that for itself before any has values.
bool Coordinator::StartServers() {
  if (reunion_) return StartLaterEpoch();
  if (startup_) {
    const std::optional<Startup::Result> result = startup_->Advance();
    if (!result) return false;
    saves_->Restore(result->job, result->is_own_checkpoint);
    for (int rank = 0; rank < std::ssize(result->job.trainers); ++rank) {
      members_.SetSteps(rank, result->job.trainers[rank].steps);
    }
  } else if (!members_.all_servers_have_joined()) {
    return false;
  }
  for (const Trainer& trainer : members_.trainers()) {
    ResumePoints::Point start;
    start.where.set_steps(trainer.status.steps());
    records_.points[trainer.rank].Add(std::move(start));
  }
  const wire::Message message;
  message->mutable_start();
  members_.TellServers(*message);
  return true;
}

bool Coordinator::StartLaterEpoch() {
  if (!members_.all_servers_have_joined() || !reunion_->is_complete()) return false;
  const absl::StatusOr<wire::Epoch> epoch = reunion_->Conclude();
  if (!epoch.ok()) {
    node_.Fail(epoch.status());
    return false;
  }
  collectives_.Restore(reunion_->MostReduced(), reunion_->MostSummed());
  const wire::Message message;
  *message->mutable_start()->mutable_epoch() = *epoch;
  if (saves_) {
    message->mutable_start()->set_last_save(
        saves_->TakeOver(records_.saves, *epoch, reunion_->handovers()));
  }
  members_.TellServers(*message);
  return true;
}

void Coordinator::Advance() {
  has_started_ = has_started_ || StartServers();
  if (!has_started_) return;
  if (saves_) {
    saves_->Advance(collectives_.can_all_answer_a_save());
    notices_->Advance();
  }
  collectives_.Advance();
  commits_.Advance();
}

}  // namespace blockmap::coordinator
