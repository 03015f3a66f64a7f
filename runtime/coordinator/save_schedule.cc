#include "runtime/coordinator/save_schedule.h"

#include <algorithm>
#include <limits>

namespace blockmap::coordinator {

void SaveSchedule::Announce() {
  if (!is_wanted_ || is_pending()) return;
  is_wanted_ = false;
  ++announced_;
  is_final_ = members_.all_have_finished();
  if (!staleness_) return;
  // A trainer that waits for slower ones can send no mark, so those first catch up with it, unless
  // they came late and are further behind than the staleness.
  int64_t fastest = 0;
  for (const Trainer& trainer : members_.trainers()) {
    if (!trainer.status.is_finished()) fastest = std::max(fastest, trainer.status.steps());
  }
  const int64_t slowest = std::min(SlowestSteps(), fastest);
  min_steps_to_hear_ = slowest + std::min(*staleness_, fastest - slowest) + 1;
}

void SaveSchedule::AnnounceToAll() {
  Announce();
  min_steps_to_hear_ = 0;
}

void SaveSchedule::Cancel() {
  cancelled_ = announced_;
  is_wanted_ = true;
  const wire::Message message;
  message->mutable_cancel_save()->set_save(cancelled_);
  members_.TellServers(*message);
}

bool SaveSchedule::all_have_marked() const {
  return std::ranges::all_of(members_.trainers(), [&](const Trainer& trainer) {
    return (!trainer.is_present() && mode_ == Mode::kAsync) || trainer.status.is_finished() ||
           trainer.status.mark() >= announced_;
  });
}

int64_t SaveSchedule::SaveToTell(const Trainer& trainer) const {
  return is_pending() && trainer.status.steps() >= min_steps_to_hear_ ? announced_ : ordered_;
}

int64_t SaveSchedule::SlowestSteps() const {
  int64_t slowest = std::numeric_limits<int64_t>::max();
  for (const Trainer& trainer : members_.trainers()) {
    if (!trainer.status.is_finished() && !trainer.status.is_away() && !IsAwaitedBy(trainer)) {
      slowest = std::min(slowest, trainer.status.steps());
    }
  }
  return slowest;
}

absl::Status SaveSchedule::OnPostpone(const Trainer& trainer, const wire::Control& message) {
  const int64_t save = message.postpone_save().save();
  if (save <= trainer.status.mark() || save > announced_) return wire::Unexpected(message);
  is_postponing_[trainer.rank] = true;
  // Sync trainers take no step without each other, so none can wait for this one. An async one must
  // not get further ahead of those that wait than the staleness allows.
  const auto is_left_behind = [&](const Trainer& other) {
    return staleness_ && IsAwaitedBy(other) &&
           trainer.status.steps() - other.status.steps() >= *staleness_;
  };
  const bool can_wait =
      mode_ == Mode::kAsync && std::ranges::none_of(members_.trainers(), is_left_behind);
  if (!can_wait && save == announced_ && is_pending()) Cancel();
  return absl::OkStatus();
}

bool SaveSchedule::is_postponed() const {
  return mode_ == Mode::kAsync && is_pending() && std::ranges::count(is_postponing_, true) > 0;
}

}  // namespace blockmap::coordinator
