#include "launcher/supervise/policy.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "runtime/job/dismissal.h"

namespace blockmap::launcher {
namespace {

// `timeout` signals its command and then its group, and a shell passes on its terminal's signals.
constexpr std::chrono::seconds kSignalEcho(1);
// A kill that is seen so long after a failure did not cause it.
constexpr std::chrono::seconds kKillWindow(1);
// So that the pserver's events have arrived from its host.
constexpr std::chrono::seconds kJoinNoticeDelay(1);
// A wrapping script says so that its command was killed.
constexpr int kKilledStatus = kSignalStatus + SIGKILL;

bool IsKilled(const ProcessState& state) {
  return state.fatal_signal != 0 || state.exit_status == kKilledStatus;
}

std::string DeathText(int signal) { return "was killed by " + SignalName(signal); }
std::string ExitText(int status) { return absl::StrCat("exited with status ", status); }

}  // namespace

SupervisionPolicy::SupervisionPolicy(std::span<const Command> commands,
                                     const SupervisionRules& rules, const JobEnd& earlier)
    : rules_(rules), restarts_(earlier.restarts), peak_bytes_(earlier.peak_bytes) {
  for (const Command& command : commands) {
    members_.push_back(MemberOf(static_cast<int>(members_.size()), command));
  }
}

SupervisionPolicy::Member SupervisionPolicy::MemberOf(int index, const Command& command) {
  return {.index = index,
          .name = command.name,
          .can_return = command.can_return,
          .is_ours = command.is_ours,
          .is_dismissible = command.is_dismissible,
          .pserver = command.pserver};
}

bool SupervisionPolicy::IsSpare(const Member& member) const {
  return member.pserver && !recovery_.IsPresent(*member.pserver);
}

bool SupervisionPolicy::HasServingPserver() const {
  return std::ranges::any_of(
      members_, [&](const Member& m) { return m.pserver && m.alive() && !IsSpare(m); });
}

void SupervisionPolicy::OnEvent(int process, const Event& event) {
  const Member& member = members_[process];
  // Other commands that a script runs inherit its descriptor, but are no part of the job.
  if (event.role != member.name) return;
  reports_.Add(event);
  recovery_.OnEvent(process, event);
  // A pserver that is cut off gives up too, while the job goes on without it.
  if (event.kind == Event::Kind::kNeedsRestart && !IsSpare(member) && !plea_) {
    plea_ = {Severity::kGaveUp, process, 1, event.message};
  }
}

void SupervisionPolicy::OnEpoch(const JobEpoch& epoch) {
  recovery_.OnEpoch(epoch);
  for (Member& member : members_) {
    if (!member.died_as_surplus || !recovery_.HasPlaceFor(*member.pserver)) continue;
    member.died_as_surplus = false;
    member.state = {};  // So that its death is observed again, and now counts.
  }
}

void SupervisionPolicy::OnJoinerStarted(int process, const Command& command) {
  if (process == std::ssize(members_)) members_.emplace_back();
  members_[process] = MemberOf(process, command);
  members_[process].is_joiner = true;
  reports_.Forget(command.name);
}

SupervisionPolicy::Actions SupervisionPolicy::DismissSurplus(Time now) {
  for (Member& member : members_) {
    if (!member.pserver || recovery_.HasPlaceFor(*member.pserver)) continue;
    DismissSpare(member, now);
  }
  return std::exchange(actions_, {});
}

SupervisionPolicy::Actions SupervisionPolicy::OnSignal(int signal, bool saves, Time now) {
  if (signal != SIGUSR1) {
    const bool is_echo = interruption_ != 0 && signal != SIGQUIT &&
                         (signal == SIGHUP || now - interrupted_at_ < kSignalEcho);
    if (!is_echo) Interrupt(signal, saves, now);
  } else if (rules_.stops_on_usr1) {
    if (is_running()) Interrupt(signal, saves, now);
  } else if (saves) {
    // Any pserver passes the request on to the coordinator.
    const auto first = std::ranges::find_if(
        members_, [&](const Member& m) { return !IsSpare(m) && !m.stopped(); });
    Signal(recovery_.has_replicas() && first != members_.end() ? *first : members_.front(),
           SIGUSR1);
  } else {
    if (std::ranges::all_of(members_, &Member::is_ours)) {
      Say("SIGUSR1 is ignored, since the job has no checkpoints");
    }
    for (const Member& member : members_) Signal(member, SIGUSR1);
  }
  return std::exchange(actions_, {});
}

SupervisionPolicy::Actions SupervisionPolicy::OnStates(std::span<const ProcessState> states,
                                                       Time now) {
  std::vector<Member*> watched;
  for (Member& member : members_) {
    if (!member.alive()) continue;
    member.state = states[member.index];
    watched.push_back(&member);
  }
  std::ranges::stable_sort(watched, {}, [](const Member* m) { return m->state.end_microseconds; });
  for (Member* member : watched) Observe(*member, now);
  if (phase_ != Phase::kEnding) CheckRecovery();
  if (has_failed() && !failed_at_) failed_at_ = now;
  Advance(now);
  return std::exchange(actions_, {});
}

bool SupervisionPolicy::IsOver() const { return std::ranges::none_of(members_, &Member::alive); }

SupervisionPolicy::Outcome SupervisionPolicy::Conclude() const {
  Outcome outcome = {.wants_restart = WantsRestart()};
  JobEnd& end = outcome.end;
  if (has_failed()) {
    const Failure failure = TracedFailure();
    outcome.culprit = failure.process;
    end.exit_status = failure.exit_status;
    end.cause = absl::StrCat(members_[failure.process].name, " ", failure.what);
  } else if (interruption_ != 0) {
    end = EndBySignal(interruption_);
  }
  end.interruption = interruption_;
  end.restarts = restarts_;
  end.peak_bytes = peak_bytes_;
  end.is_out_of_memory = failure_.severity == Severity::kOutOfMemory;
  end.has_lost_a_host =
      failure_.severity == Severity::kHostLost || (has_lost_a_host_ && outcome.wants_restart);
  for (const Member& member : members_) {
    if (member.was_asked_to_end) outcome.ended_by_supervisor.push_back(member.index);
  }
  return outcome;
}

void SupervisionPolicy::Observe(Member& member, Time now) {
  const ProcessState& state = member.state;
  int64_t& peak = peak_bytes_[member.name];
  peak = std::max(peak, state.peak_bytes);
  // Peers may well miss a host before its connection is given up.
  if (!state.host_loss.empty() && interruption_ == 0) return ObserveHostLoss(member);
  if (phase_ == Phase::kEnding) return;  // From here on, the failures are our own doing.
  member.stopped_since =
      member.stopped() ? member.stopped_since.value_or(now) : std::optional<Time>();
  if (rules_.max_bytes && peak > *rules_.max_bytes) {
    Blame(member, Severity::kOutOfMemory, 1,
          absl::StrCat("used ", BytesText(peak), ", more than --max-memory allows"));
  } else if (IsSpare(member)) {
    ObserveSpare(member, now);
  } else if (member.stopped_since && now - *member.stopped_since >= rules_.stop_timeout) {
    RestartOrBlame(member, Severity::kStopped, 1, "was stopped by a signal");
  } else if (dismissed_at_ && state.fatal_signal == kDismissalSignal) {
    EndUnusedPservers(now);
  } else if (IsKilled(state) && failed_at_ && now - *failed_at_ > kKillWindow) {
    return;
  } else if (state.fatal_signal != 0) {
    ObserveDeath(member);
  } else if (state.exit_status != 0) {
    ObserveExit(member);
  }
}

void SupervisionPolicy::ObserveHostLoss(Member& member) {
  has_lost_a_host_ = true;
  const std::string what = "was lost: " + member.state.host_loss;
  if (!IsSpare(member) && !CanOutlive(member)) return Blame(member, Severity::kHostLost, 1, what);
  if (is_running()) GoOnWithout(member, 1, what);
}

void SupervisionPolicy::ObserveSpare(Member& member, Time now) {
  const ProcessState& state = member.state;
  const bool is_stuck = member.stopped_since && now - *member.stopped_since >= rules_.stop_timeout;
  const bool has_died = !member.alive() && (state.fatal_signal != 0 || state.exit_status != 0);
  if ((!is_stuck && !has_died) || member.dismissed_at || dismissed_at_ || has_failed()) return;
  const std::string what = is_stuck                  ? "was stopped by a signal"
                           : state.fatal_signal != 0 ? DeathText(state.fatal_signal)
                                                     : ExitText(state.exit_status);
  GoOnWithout(member, 1, what);
}

void SupervisionPolicy::ObserveDeath(Member& member) {
  const int signal = member.state.fatal_signal;
  const std::string what = DeathText(signal);
  // That is how many programs report an error, stock Paddle that of a peer among them.
  if (signal == SIGABRT && !member.is_ours) {
    return Blame(member, Severity::kFailed, kSignalStatus + signal, what);
  }
  RestartOrBlame(member, Severity::kKilled, kSignalStatus + signal, what);
}

void SupervisionPolicy::ObserveExit(Member& member) {
  const int status = member.state.exit_status;
  const std::string what = ExitText(status);
  if (status == kKilledStatus) return RestartOrBlame(member, Severity::kKilled, status, what);
  if (!member.is_ours) return Blame(member, Severity::kFailed, status, what);
  if (status != kBadInputStatus) return Blame(member, Severity::kOursFailed, status, what);
  if (member.was_restarted) return BlameLateReturn(member);
  Blame(member, Severity::kBadInput, status, what);
}

void SupervisionPolicy::RestartOrBlame(Member& member, Severity severity, int exit_status,
                                       const std::string& what) {
  if (CanOutlive(member)) return GoOnWithout(member, exit_status, what);
  recovery_.Close(member.index);  // The restart that its predecessor has used stays used.
  const bool may_restart = !has_failed() && restarts_ < rules_.max_restarts;
  if (may_restart && member.can_return) {
    member.was_restarted = true;
    return Restart(member, what);
  }
  if (may_restart && CanReplace(member)) {
    recovery_.Open({member.index, std::nullopt, exit_status, what, /*has_used_restart=*/true});
    return Restart(member, what);
  }
  if (const std::string obstacle = recovery_.ObstacleOf(member.index).value_or("");
      may_restart && !obstacle.empty()) {
    Say(absl::StrCat(member.name, " cannot be started again alone, since ", obstacle));
  }
  Blame(member, severity, exit_status, what);
}

// A launcher that has only pservers has nothing to go on with.
bool SupervisionPolicy::CanOutlive(const Member& pserver) const {
  return pserver.pserver && is_running() && !has_failed() &&
         recovery_.MayOutlive(*pserver.pserver) &&
         std::ranges::any_of(members_, [](const Member& m) { return !m.pserver; });
}

void SupervisionPolicy::GoOnWithout(Member& pserver, int exit_status, const std::string& what) {
  const ProcessState& state = pserver.state;
  const bool has_place = recovery_.HasPlaceFor(*pserver.pserver);
  // A joiner that has failed by itself would only fail again.
  const bool is_worth_it =
      state.host_loss.empty() && (!pserver.is_joiner || pserver.alive() || IsKilled(state)) &&
      std::ranges::any_of(members_, [](const Member& m) { return !m.pserver && m.alive(); });
  const bool rejoins =
      has_place && is_worth_it && rules_.can_start_joiners && restarts_ < rules_.max_restarts;
  if (!IsSpare(pserver))
    recovery_.Open({pserver.index, pserver.pserver, exit_status, what, rejoins});
  if (rejoins) return Restart(pserver, what);
  Say(absl::StrCat(pserver.name, " ", what, "; the job goes on without it"));
  pserver.died_as_surplus = !has_place && !pserver.alive();
  if (!pserver.alive()) return;
  Signal(pserver, SIGKILL);
  pserver.dismissed_at = pserver.stopped_since;
}

bool SupervisionPolicy::CanReplace(const Member& trainer) const {
  return recovery_.ObstacleOf(trainer.index) == "" && HasServingPserver();
}

void SupervisionPolicy::Restart(Member& member, const std::string& what) {
  using Kind = SupervisorAction::Kind;
  ++restarts_;
  Say(absl::StrCat(member.name, " ", what, "; starting it again"));
  actions_.push_back(
      {.kind = member.pserver ? Kind::kRejoin : Kind::kRestart, .process = member.index});
  member.state = {};
  member.stopped_since.reset();
  member.is_joiner = member.pserver.has_value();
  reports_.Forget(member.name);
}

void SupervisionPolicy::Blame(const Member& member, Severity severity, int exit_status,
                              const std::string& what) {
  if (severity > failure_.severity) failure_ = {severity, member.index, exit_status, what};
}

// The restart that it has used is then one of the whole job.
void SupervisionPolicy::BlameLateReturn(const Member& member) {
  if (failure_.severity >= Severity::kKilled) return;
  --restarts_;
  Blame(member, Severity::kKilled, 1, "came back too late");
}

// An exit status alone does not tell a process that failed from one that was told of a failure.
SupervisionPolicy::Failure SupervisionPolicy::TracedFailure() const {
  if (failure_.severity > Severity::kFailed) return failure_;
  std::set<std::string> names;
  for (const Member& member : members_) names.insert(member.name);
  const std::string& first = members_[failure_.process].name;
  const FailureReports::Origin origin = reports_.OriginOf(first, names);
  if (origin.process == first) return failure_;
  const Member& culprit = *std::ranges::find(members_, origin.process, &Member::name);
  if (!culprit.was_asked_to_end) {
    if (const int signal = culprit.state.fatal_signal) {
      return {failure_.severity, culprit.index, kSignalStatus + signal, DeathText(signal)};
    }
    if (const int status = culprit.state.exit_status) {
      return {failure_.severity, culprit.index, status, ExitText(status)};
    }
  }
  // Its own log may say nothing, as when a step has timed out while it hung.
  return {failure_.severity, culprit.index, failure_.exit_status,
          origin.accusation.empty() ? "failed" : "failed: " + origin.accusation};
}

void SupervisionPolicy::Interrupt(int signal, bool saves, Time now) {
  if (interruption_ == 0) {
    interruption_ = signal;
    interrupted_at_ = now;
  }
  if (signal == SIGQUIT) phase_ = Phase::kEnding;
  is_saving_ = is_running() && saves;
  Escalate(now);
  if (!is_saving_) return;
  Say("saving a checkpoint before the job stops; a second signal ends it at once");
  deadline_ = Time::max();
}

void SupervisionPolicy::Advance(Time now) {
  if (is_saving_ && !CanStillSave()) {
    is_saving_ = false;
    deadline_ = now + rules_.grace;
    for (Member& member : members_) {
      if (!member.is_ours) AskToEnd(member);
    }
  }
  if (phase_ != Phase::kEnding) CheckRestarted(now);
  // The others have nothing to say that is worth waiting for.
  if (phase_ != Phase::kEnding && (WantsRestart() || failure_.severity == Severity::kOutOfMemory)) {
    phase_ = Phase::kEnding;
    return Escalate(now);
  }
  if (is_running()) {
    NoteEarlyExit(now);
    if (!has_failed()) return DismissUnneeded(now);
    phase_ = Phase::kGrace;
    deadline_ = now + rules_.grace;
  }
  const bool nobody_can_speak =
      std::ranges::all_of(members_, [](const Member& m) { return !m.alive() || m.stopped(); });
  if (now >= deadline_ || (phase_ == Phase::kGrace && nobody_can_speak)) Escalate(now);
}

// Without replicas only the first process can complete a save. Pservers would also wait long for a
// trainer's replacement, and none is started now.
bool SupervisionPolicy::CanStillSave() const {
  const auto is_missed = [&](const Member& m) {
    return !m.alive() && IsKilled(m.state) && recovery_.ObstacleOf(m.index) == "";
  };
  if (std::ranges::any_of(members_, is_missed)) return false;
  return recovery_.has_replicas() ? HasServingPserver() : members_.front().alive();
}

// Whatever fails before the job has got over a loss is put down to that loss. The restarts of
// single processes have then come to nothing, so the one of the whole job counts in their place.
void SupervisionPolicy::CheckRecovery() {
  const std::optional<Failure> plea = std::exchange(plea_, std::nullopt);
  const std::vector<Recovery::Loss> losses = recovery_.open_losses();
  const auto is_trainers = [](const Recovery::Loss& loss) { return !loss.pserver; };
  const bool is_too_late = std::ranges::any_of(losses, is_trainers) && !HasServingPserver();
  if (!plea && !has_failed() && !is_too_late) return;
  if (losses.empty()) {
    if (plea) Blame(members_[plea->process], Severity::kGaveUp, 1, "cannot go on: " + plea->what);
    return;
  }
  if (std::exchange(has_given_up_, true)) return;
  restarts_ -= std::ranges::count(losses, true, &Recovery::Loss::has_used_restart);
  const Recovery::Loss& loss = losses.back();
  Blame(members_[loss.process], Severity::kKilled, loss.exit_status,
        plea ? absl::StrCat(loss.what, " (", plea->what, ")") : loss.what);
}

// One that was lost after its last step comes back to a job that has succeeded without it.
void SupervisionPolicy::CheckRestarted(Time now) {
  const auto is_past_needing = [](const Member& m) {
    return m.can_return || (!m.alive() && m.state.exit_status == 0 && m.state.fatal_signal == 0);
  };
  if (!std::ranges::all_of(members_, is_past_needing)) return;
  if (!unneeded_since_) unneeded_since_ = now;
  for (const Member& member : members_) {
    const bool is_late =
        member.alive() ? now - *unneeded_since_ >= rules_.grace : member.state.exit_status != 0;
    if (member.was_restarted && is_late) BlameLateReturn(member);
  }
}

// Ours would wait in silence for a trainer that has succeeded at something else.
void SupervisionPolicy::NoteEarlyExit(Time now) {
  const auto left =
      std::ranges::find_if(members_, [](const Member& m) { return !m.is_ours && !m.alive(); });
  if (has_checked_joins_ || has_failed() || dismissed_at_ || !members_.front().is_ours ||
      left == members_.end()) {
    return;
  }
  if (!first_exit_at_) first_exit_at_ = now;
  if (now - *first_exit_at_ < kJoinNoticeDelay) return;
  has_checked_joins_ = true;
  if (reports_.have_all_trainers_joined()) return;
  Say(absl::StrCat(left->name, " has exited with status 0, but not every trainer has joined the ",
                   "job; the pservers wait for them until --connect-timeout"));
}

// Ours end by themselves, however long their last save takes. Others may serve for ever.
void SupervisionPolicy::DismissUnneeded(Time now) {
  const auto is_needed = [&](const Member& m) {
    return m.alive() && !m.is_dismissible && !IsSpare(m);
  };
  if (std::ranges::any_of(members_, is_needed)) return;
  for (Member& member : members_) {
    if (!member.alive()) continue;
    if (IsSpare(member)) {
      DismissSpare(member, now);
    } else if (member.is_ours) {
      if (!dismissed_at_) Signal(member, kDismissalSignal);
    } else if (dismissed_at_ && now - *dismissed_at_ >= rules_.grace) {
      return Escalate(now);
    }
  }
  if (!dismissed_at_) dismissed_at_ = now;
}

// It has nothing to save.
void SupervisionPolicy::DismissSpare(Member& member, Time now) {
  if (!member.dismissed_at) {
    member.dismissed_at = now;
    Signal(member, kDismissalSignal);
  } else if (now - *member.dismissed_at >= rules_.grace) {
    member.dismissed_at = now;
    Signal(member, SIGKILL);
  }
}

// The other pservers have nothing to finish either, and may have taken this one's end amiss.
void SupervisionPolicy::EndUnusedPservers(Time now) {
  Say("no trainer has used the pservers");
  failure_ = {};
  phase_ = Phase::kEnding;
  deadline_ = now;
}

void SupervisionPolicy::Escalate(Time now) {
  for (Member& member : members_) {
    if (!member.alive()) continue;
    // Its peers give up on a stopped process somewhat before we would.
    if (phase_ == Phase::kGrace && member.stopped() && !IsSpare(member)) {
      Blame(member, Severity::kStopped, 1, "was stopped by a signal");
    }
    if (phase_ == Phase::kEnding) {
      Signal(member, SIGKILL);
      member.was_asked_to_end = true;
    } else if (member.is_ours || !is_saving_) {  // A save needs the user's trainers.
      AskToEnd(member);
    }
  }
  phase_ = Phase::kEnding;
  deadline_ = now + rules_.grace;
}

void SupervisionPolicy::AskToEnd(Member& member) {
  if (!member.alive()) return;
  const bool passes_on = !member.is_ours && interruption_ != 0 && interruption_ != SIGUSR1;
  Signal(member, passes_on ? interruption_ : SIGTERM);
  member.was_asked_to_end = true;
}

bool SupervisionPolicy::WantsRestart() const {
  const Severity severity = failure_.severity;
  return interruption_ == 0 && restarts_ < rules_.max_restarts &&
         (severity == Severity::kKilled || severity == Severity::kStopped ||
          severity == Severity::kHostLost || severity == Severity::kGaveUp);
}

void SupervisionPolicy::Signal(const Member& member, int signal) {
  if (!member.alive()) return;
  actions_.push_back(
      {.kind = SupervisorAction::Kind::kSignal, .process = member.index, .signal = signal});
}

void SupervisionPolicy::Say(std::string message) {
  actions_.push_back({.kind = SupervisorAction::Kind::kLog, .message = std::move(message)});
}

}  // namespace blockmap::launcher
