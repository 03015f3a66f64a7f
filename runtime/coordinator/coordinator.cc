#include "runtime/coordinator/coordinator.h"

namespace blockmap::coordinator {

Coordinator::Coordinator(const CoordinatorSettings& settings, const BlockMap& map,
                         connection::Node& node)
    : node_(node),
      folder_(settings.folder),
      has_started_(!settings.starts_servers),
      members_(map),
      schedule_(members_, map.mode, settings.staleness),
      startup_(folder_ ? std::make_unique<Startup>(node, members_, *folder_, *settings.background)
                       : nullptr),
      saves_(folder_ ? std::make_unique<Saves>(map, node, members_, schedule_, *folder_,
                                               *settings.background)
                     : nullptr),
      notices_(folder_ ? std::make_unique<SaveNotices>(members_, schedule_, *saves_) : nullptr),
      collectives_(node, members_, map.mode, schedule_, saves_.get(), notices_.get()),
      commits_(map, members_, schedule_),
      totals_(map, members_) {}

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
      return index == 0 ? OnTrainerStatus(message) : wire::Unexpected(message);
    case wire::Control::kStepApplied:
      if (index != 0) return wire::Unexpected(message);
      if (saves_) saves_->OnStepApplied(message.step_applied().step());
      return absl::OkStatus();
    case wire::Control::kValuesWritten:
      if (saves_) saves_->OnValuesWritten();
      return absl::OkStatus();
    case wire::Control::kPrepared:
    case wire::Control::kWithdraw:
      return commits_.OnVote(index, message);
    case wire::Control::kPartialTotals:
      return totals_.Add(index, message);
    default:
      return saves_ ? OnSaveMessage(index, message) : wire::Unexpected(message);
  }
}

absl::Status Coordinator::OnSaveMessage(int server, const wire::Control& message) {
  if (message.has_loaded()) return startup_->OnLoaded(server, message);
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
         message.has_all_reduce() || message.has_ask_save() || message.has_broadcast();
}

absl::Status Coordinator::OnTrainerMessage(int rank, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  const Trainer& trainer = members_.trainers()[rank];
  // A signal may make it ask at any time.
  if (message.has_ask_save() && saves_) {
    saves_->OnAskSave(message.ask_save());
    return absl::OkStatus();
  }
  const bool is_between_steps = trainer.status.phase() == wire::TrainerStatus::PRESENT &&
                                trainer.status.dones() > 0 && !trainer.status.is_finished();
  if (!is_between_steps) return wire::Unexpected(message);
  if (message.has_all_reduce()) return collectives_.OnAllReduce(trainer, envelope);
  if (message.has_broadcast()) return collectives_.OnBroadcast(trainer, envelope);
  if (!saves_) return wire::Unexpected(message);
  if (message.has_state()) return saves_->OnState(rank, envelope);
  if (message.has_postpone_save()) return schedule_.OnPostpone(trainer, message);
  notices_->OnAwaitSave(rank, envelope.request);
  return absl::OkStatus();
}

// Async trainers leave quietly when they lose a pserver, so the coordinator must be able to see
// that for itself before any has values.
bool Coordinator::StartServers() {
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
  const wire::Message message;
  message->mutable_start();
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
