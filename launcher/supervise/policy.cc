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
    members_.push_back({.index = static_cast<int>(members_.size()),
                        .name = command.name,
                        .can_return = command.can_return,
                        .is_ours = command.is_ours,
                        .is_dismissible = command.is_dismissible});
  }
}

void SupervisionPolicy::OnEvent(int process, const Event& event) {
  // Other commands that a script runs inherit its descriptor, but are no part of the job.
  if (event.role == members_[process].name) reports_.Add(event);
}

SupervisionPolicy::Actions SupervisionPolicy::OnSignal(int signal, bool saves, Time now) {
  if (signal != SIGUSR1) {
    const bool is_echo = interruption_ != 0 && signal != SIGQUIT &&
                         (signal == SIGHUP || now - interrupted_at_ < kSignalEcho);
    if (!is_echo) Interrupt(signal, saves, now);
  } else if (rules_.stops_on_usr1) {
    if (is_running()) Interrupt(signal, saves, now);
  } else if (saves) {
    Signal(members_.front(), SIGUSR1);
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
  end.has_lost_a_host = failure_.severity == Severity::kHostLost;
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
  if (!state.host_loss.empty() && interruption_ == 0) {
    return Blame(member, Severity::kHostLost, 1, "was lost: " + state.host_loss);
  }
  if (phase_ == Phase::kEnding) return;  // From here on, the failures are our own doing.
  member.stopped_since =
      member.stopped() ? member.stopped_since.value_or(now) : std::optional<Time>();
  if (rules_.max_bytes && peak > *rules_.max_bytes) {
    Blame(member, Severity::kOutOfMemory, 1,
          absl::StrCat("used ", BytesText(peak), ", more than --max-memory allows"));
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
  if (!member.can_return || has_failed() || restarts_ >= rules_.max_restarts) {
    return Blame(member, severity, exit_status, what);
  }
  ++restarts_;
  Say(absl::StrCat(member.name, " ", what, "; starting it again"));
  actions_.push_back({.kind = SupervisorAction::Kind::kRestart, .process = member.index});
  member.state = {};
  member.stopped_since.reset();
  member.was_restarted = true;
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
  // Only the first process can complete a save.
  if (is_saving_ && !members_.front().alive()) {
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
  const auto is_needed = [](const Member& m) { return m.alive() && !m.is_dismissible; };
  if (std::ranges::any_of(members_, is_needed)) return;
  for (const Member& member : members_) {
    if (!member.alive()) continue;
    if (member.is_ours) {
      if (!dismissed_at_) Signal(member, kDismissalSignal);
    } else if (dismissed_at_ && now - *dismissed_at_ >= rules_.grace) {
      return Escalate(now);
    }
  }
  if (!dismissed_at_) dismissed_at_ = now;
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
    if (phase_ == Phase::kGrace && member.stopped()) {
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
          severity == Severity::kHostLost);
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
