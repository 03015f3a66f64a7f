#include "runtime/coordinator/saves.h"

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "runtime/wire/text.h"

namespace blockmap::coordinator {
namespace {

std::string PreciseSeconds(Duration time) {
  return absl::StrFormat("%.3f s", std::chrono::duration<double>(time).count());
}

}  // namespace

void Saves::Restore(const checkpoint::JobRecord& job, bool is_own_checkpoint) {
  states_.Restore(job);
  steps_ = first_step_ = job.step;
  if (is_own_checkpoint) saved_step_ = steps_;
  rewrites_ = job.rewrites;
  are_values_saved_ = is_own_checkpoint;
}

SaveRecord Saves::Record() const {
  return {.announced = schedule_.announced(),
          .settled = settled_,
          .cancelled = schedule_.cancelled(),
          .failure = failure_,
          .saved_step = is_writing() ? std::nullopt : saved_step_,
          .step = steps_,
          .rewrites = rewrites_ + (are_values_saved_ ? 1 : 0),
          // A later save makes up for an amendment that is not written.
          .is_wanted = schedule_.is_wanted() || (!amendable_.empty() && is_amended_),
          .stop_is_wanted = stop_is_wanted_,
          .stop_reason = stop_reason_};
}

// A script may be waiting for the last save, so that is taken again if the job is still there.
int64_t Saves::TakeOver(const SaveRecord& record, const wire::Epoch& epoch,
                        std::span<const wire::Handover> handovers) {
  first_step_ = -1;
  steps_ = epoch.step();
  if (record.step == steps_) rewrites_ = record.rewrites;
  stop_is_wanted_ = record.stop_is_wanted;
  stop_reason_ = record.stop_reason;
  int64_t last = record.announced;
  int64_t settled = record.settled;
  failure_ = record.failure;
  for (const wire::Handover& each : handovers) {
    last = std::max(last, each.announced_save());
    if (each.last_result().save() <= settled) continue;
    settled = each.last_result().save();
    const std::string& failure = each.last_result().failure();
    failure_ = failure.empty() ? absl::OkStatus() : absl::AbortedError(wire::Printable(failure));
  }
  bool goes_on = last > std::max(settled, record.cancelled) &&
                 std::ranges::count(handovers, last, &wire::Handover::announced_save) > 0;
  for (int rank = 0; rank < std::ssize(handovers); ++rank) {
    const wire::Handover& each = handovers[rank];
    const bool has_moved_on =
        each.has_left_save() || each.announced_after() != epoch.trainer_steps(rank);
    goes_on &= !each.is_new() && !(each.announced_save() == last && has_moved_on);
  }
  const bool is_broken_off = last > settled && !goes_on;
  if (is_broken_off) failure_ = absl::AbortedError("the job has lost a process during the save");
  settled_ = goes_on ? last - 1 : last;
  schedule_.StartAfter(settled_, goes_on);
  const std::optional<int64_t> every = folder_.options().every;
  const bool is_due = every && steps_ > 0 && steps_ % *every == 0 && record.saved_step != steps_;
  schedule_.set_wanted(record.is_wanted || stop_is_wanted_ || is_broken_off ||
                       (is_due && !goes_on));
  first_claim_ = node_.now();
  ClaimFolder();
  return settled_;
}

void Saves::ClaimFolder() {
  claim_ = Claim::kTrying;
  last_claim_ = node_.now();
  background_.Run([this] {
    background_.Post([this, result = Catching([this] { return folder_.ClaimAgain(); })] {
      claim_ = result.ok() ? Claim::kHeld : Claim::kRefused;
      claim_failure_ = result;
    });
  });
}

void Saves::OnTick() {
  if (claim_ == Claim::kRefused && node_.now() - last_claim_ >= node_.ping_period() / 4) {
    ClaimFolder();
  }
}

void Saves::GiveUpSave() {
  schedule_.Cancel();
  schedule_.set_wanted(false);
  failure_ = absl::AbortedError(absl::StrCat("the checkpoint of step ", steps_,
                                             " was not saved: ", claim_failure_.message()));
  node_.reporter().Warning(failure_.message());
  if (stop_is_wanted_) node_.Fail(failure_);
}

absl::Status Saves::OnState(int rank, const Envelope& envelope) {
  ASSIGN_OR_RETURN(const bool differs, states_.Take(rank, envelope));
  if (differs) saved_step_.reset();
  if (envelope.message.state().is_frozen()) return absl::OkStatus();
  is_amended_ |= differs;
  schedule_.EndPostponement(rank);
  return absl::OkStatus();
}

void Saves::OnAskSave(const wire::AskSave& request) {
  if (members_.all_have_finished()) return;  // The last save is coming anyway.
  const std::string reason = wire::Printable(request.reason());
  // Processes that have yet to start could keep it waiting, and there is nothing to lose.
  if (request.and_stop() && reason.empty() && steps_ == first_step_) {
    return node_.Fail(absl::CancelledError("the job was told to stop before it had taken a step"));
  }
  schedule_.Want();
  stop_is_wanted_ |= request.and_stop();
  if (reason.empty() || !stop_reason_.empty()) return;
  stop_reason_ = reason;
  // A table that is full would go on growing while the save is put off.
  const wire::Message message;
  message->mutable_urge_save();
  for (const Trainer& trainer : members_.trainers()) {
    if (trainer.connection != nullptr && !trainer.status.is_finished()) {
      trainer.connection->Send(*message);
    }
  }
}

void Saves::OnStepApplied(int64_t step) {
  steps_ = step;
  has_step_just_ended_ = true;
  rewrites_ = 0;
  are_values_saved_ = false;
  WriteAmendment();
  const std::optional<int64_t> every = folder_.options().every;
  if (every && step % *every == 0 && !schedule_.is_postponed()) schedule_.Want();
}

void Saves::OnValuesWritten() {
  if (std::exchange(are_values_saved_, false)) ++rewrites_;
  saved_step_.reset();
  amendable_.clear();
}

// At the end of a step, when every trainer has given the state that it began the step with.
void Saves::WriteAmendment() {
  if (amendable_.empty()) return;
  const std::filesystem::path checkpoint = std::exchange(amendable_, {});
  if (!is_amended_) return;
  std::vector<TensorFile> states;
  for (checkpoint::TrainerRecord& trainer : states_.RecordOf(steps_, members_).trainers) {
    states.push_back(std::move(trainer.state));
  }
  background_.Run([this, checkpoint, states] { folder_.Amend(checkpoint, states); });
}

bool Saves::may_announce() const {
  return !states_.lacks_frozen() || members_.trainers().front().status.is_finished();
}

void Saves::Advance(bool can_announce) {
  const bool have_finished = members_.all_have_finished();
  if (have_finished && !schedule_.is_pending() && !is_writing() &&
      !std::exchange(has_seen_end_, true)) {
    schedule_.set_wanted(saved_step_ != steps_ && folder_.can_save().ok() &&
                         (steps_ > 0 || !folder_.options().only_if_trained));
    if (!schedule_.is_wanted() && saved_step_ != steps_) failure_ = absl::OkStatus();
  }
  // Sync trainers must all hear of a save after the same step.
  const bool is_after_step = std::exchange(has_step_just_ended_, false);
  const bool is_time = have_finished          ? has_seen_end_
                       : mode_ == Mode::kSync ? is_after_step
                                              : can_announce;
  if (is_time && may_announce()) schedule_.Announce();
  if (!schedule_.is_pending() || is_writing() || !schedule_.all_have_marked()) return;
  if (claim_ == Claim::kHeld) return Order();
  const bool is_overdue = node_.now() - first_claim_ >= 2 * node_.options().failure_timeout;
  if (claim_ == Claim::kRefused && is_overdue) GiveUpSave();
}

void Saves::Order() {
  const checkpoint::Label label = folder_.NextLabel(steps_);
  order_.set_save(schedule_.Order());
  order_.set_step(label.step);
  order_.set_revision(label.revision);
  order_.set_is_last(schedule_.is_final() || stop_is_wanted_);
  job_ = states_.RecordOf(steps_, members_);
  job_.rewrites = rewrites_;
  job_.has_shard = members_.roster().is_present;
  order_.set_job_token(folder_.job_token());
  are_values_saved_ = true;
  acks_.Open(members_.roster());
  ordered_at_ = node_.now();
  pause_ = {};
  saved_step_ = steps_;
  amendable_.clear();
  is_amended_ = false;
  background_.Run([this, label] { folder_.BeginSave(label); });
  const wire::Message message;
  *message->mutable_save_shard() = order_;
  members_.TellServers(*message);
}

absl::Status Saves::OnShardSaved(int server, const wire::Control& message) {
  if (!acks_.Awaits(server)) return wire::Unexpected(message);
  acks_.Add(server, wire::Decode(message.shard_saved().result()));
  pause_ = std::max(pause_, Duration(message.shard_saved().pause_nanoseconds()));
  if (!acks_.is_complete()) return absl::OkStatus();
  // A save that was urged may not be one to resume from, so it pushes no other out.
  background_.Run([this, label = checkpoint::Label{order_.step(), order_.revision()},
                   shards = acks_.failure(), job = std::exchange(job_, {}),
                   prunes = stop_reason_.empty()] {
    const auto settle = [&] { return folder_.Settle(label, shards, job, prunes); };
    background_.Post([this, saved = Catching(settle)] { OnSettled(saved); });
  });
  return absl::OkStatus();
}

void Saves::OnSettled(const absl::StatusOr<std::filesystem::path>& saved) {
  settled_ = order_.save();
  failure_ = absl::OkStatus();
  if (saved.ok()) {
    if (saved_step_ == steps_ && mode_ == Mode::kSync) amendable_ = *saved;
    node_.reporter().Info(
        absl::StrCat("saved the checkpoint ", Quote(saved->string()), " in ",
                     PreciseSeconds(node_.now() - ordered_at_),
                     order_.is_last() ? "" : ", with a pause of " + PreciseSeconds(pause_)));
    node_.reporter().Saved(order_.step(), *saved);
  } else {
    saved_step_.reset();
    failure_ = absl::AbortedError(absl::StrCat("the checkpoint of step ", order_.step(),
                                               " was not saved: ", saved.status().message()));
    node_.reporter().Warning(failure_.message());
  }
  if (!update_failure_.ok()) return node_.Fail(update_failure_);
  if (order_.is_last() && !members_.all_have_finished()) EndStoppedJob();
}

void Saves::EndStoppedJob() {
  const int64_t step = order_.step();
  if (!stop_reason_.empty()) {
    return node_.Fail(absl::ResourceExhaustedError(absl::StrCat(
        stop_reason_, ". ",
        failure_.ok() ? absl::StrCat("Step ", step, " is saved, and --resume goes on from there")
                      : absl::StrCat("Also, ", failure_.message()))));
  }
  if (!failure_.ok()) return node_.Fail(failure_);
  node_.Fail(absl::CancelledError(absl::StrCat("the job was told to stop, and has saved step ",
                                               step, "; --resume goes on from there")));
}

absl::Status Saves::OnUpdateFailed(int server, const wire::Control& message) {
  const wire::UpdateFailed& report = message.update_failed();
  if (report.save() > schedule_.ordered()) return wire::Unexpected(message);
  update_failure_.Update(
      Blaming(ProcessId::Pserver(server), absl::AbortedError(wire::Printable(report.reason()))));
  if (report.save() <= settled_) node_.Fail(update_failure_);
  return absl::OkStatus();
}

bool Saves::is_done() const {
  return has_seen_end_ && !schedule_.is_wanted() && !schedule_.is_pending() && !is_writing();
}

}  // namespace blockmap::coordinator
