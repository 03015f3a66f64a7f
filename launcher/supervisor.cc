#include "launcher/supervisor.h"

#include <algorithm>
#include <csignal>
#include <cstring>
#include <fstream>
#include <list>
#include <optional>

#include "launcher/log_files.h"
#include "launcher/signal_watch.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::launcher {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kRefreshPeriod(100);
constexpr int kLogEndLines = 10;
constexpr int kSignalStatus = 128;

std::string SignalName(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? absl::StrCat("SIG", name) : absl::StrCat("signal ", signal);
}

// A failure makes the peers fail too, and they may well exit first. So the process at fault is the
// first with the strongest kind of failure.
enum class Blame { kNone, kFailed, kStopped, kBadInput, kKilled };

class Job {
 public:
  // `restarts` counts those of the whole job's life.
  Job(const Supervision& supervision, int64_t& restarts)
      : supervision_(supervision), restarts_(restarts) {}

  absl::Status Start(const Command& command) {
    ASSIGN_OR_RETURN(Child child, Child::Start(command));
    members_.push_back({&command, std::move(child)});
    return absl::OkStatus();
  }

  // Whether starting all processes again could mend the failure.
  bool WantsRestart() const {
    return end_.interruption == 0 && restarts_ < supervision_.most_restarts &&
           (blame_ == Blame::kKilled || blame_ == Blame::kStopped);
  }

  void AskForSave() const {
    if (!supervision_.saves) return Say("SIGUSR1 is ignored, since the job has no checkpoints");
    members_.front().child.Signal(SIGUSR1);
  }

  void Say(const std::string& message) const {
    if (supervision_.log) supervision_.log(message);
  }

  bool Over() const {
    return std::ranges::none_of(members_, [](const Member& m) { return m.child.alive(); });
  }

  void Interrupt(int signal, Clock::time_point now) {
    if (end_.interruption == 0) end_.interruption = signal;
    const bool was_running = phase_ == Phase::kRunning;
    if (was_running) {
      end_.exit_status = kSignalStatus + signal;
      end_.cause = "the job was ended by " + SignalName(signal);
    }
    Escalate(now);
    if (!was_running || !supervision_.saves) return;
    Say("saving a checkpoint before the job stops; a second signal ends it at once");
    is_saving_ = true;
    deadline_ = Clock::time_point::max();
  }

  absl::Status Advance(Clock::time_point now) {
    for (Member& member : members_) Observe(member, now);
    RETURN_IF_ERROR(ReplaceLost());
    Decide(now);
    return absl::OkStatus();
  }

  // Tells the logs of those that were ended why they break off.
  JobEnd Finish() {
    if (!end_.log.empty()) end_.log_end = LastLines(end_.log, kLogEndLines);
    for (const Member& member : members_) {
      if (!member.signalled) continue;
      std::ofstream(member.command->log, std::ios::app)
          << "supervisor: ended this process because " << end_.cause << '\n';
    }
    return end_;
  }

 private:
  enum class Phase { kRunning, kGrace, kEnding };

  struct Member {
    const Command* command;
    Child child;
    std::optional<Clock::time_point> stopped_since;
    bool signalled = false;
    bool has_returned = false;
    std::string loss;  // If set, how it was lost, and it is to be started again.
  };

  void Decide(Clock::time_point now) {
    // Only the first process can complete a save.
    if (is_saving_ && !members_.front().child.alive()) {
      is_saving_ = false;
      deadline_ = std::min(deadline_, now + supervision_.grace);
    }
    if (phase_ != Phase::kEnding) CheckReturned(now);
    // The others have nothing to say that is worth waiting for.
    if (phase_ != Phase::kEnding && WantsRestart()) {
      phase_ = Phase::kEnding;
      return Escalate(now);
    }
    if (phase_ == Phase::kRunning) {
      if (blame_ == Blame::kNone) return;
      phase_ = Phase::kGrace;
      deadline_ = now + supervision_.grace;
    }
    const bool nobody_can_speak = std::ranges::all_of(
        members_, [](const Member& m) { return !m.child.alive() || m.child.stopped(); });
    if (now >= deadline_ || (phase_ == Phase::kGrace && nobody_can_speak)) Escalate(now);
  }

  absl::Status ReplaceLost() {
    for (auto member = members_.begin(); member != members_.end();) {
      if (member->loss.empty()) {
        ++member;
        continue;
      }
      const Command& command = *member->command;
      Say(absl::StrCat(command.name, " ", member->loss, "; starting it again"));
      member = members_.erase(member);
      if (supervision_.before_restart) supervision_.before_restart();
      RETURN_IF_ERROR(Start(command));
      members_.back().has_returned = true;
    }
    return absl::OkStatus();
  }

  // One that was lost after its last step comes back to a job that has succeeded without it.
  void CheckReturned(Clock::time_point now) {
    const auto is_past_needing = [](const Member& m) {
      return m.command->can_return ||
             (!m.child.alive() && m.child.exit_status() == 0 && m.child.fatal_signal() == 0);
    };
    if (!std::ranges::all_of(members_, is_past_needing)) return;
    if (!unneeded_since_) unneeded_since_ = now;
    for (const Member& member : members_) {
      const bool is_late = member.child.alive() ? now - *unneeded_since_ >= supervision_.grace
                                                : member.child.exit_status() != 0;
      if (member.has_returned && is_late) AccuseOfComingLate(member);
    }
  }

  // The restart that it has used is then one of the whole job.
  void AccuseOfComingLate(const Member& member) {
    if (blame_ == Blame::kKilled) return;
    --restarts_;
    Accuse(member, Blame::kKilled, 1, "came back too late");
  }

  void Lose(Member& member, Blame blame, int exit_status, const std::string& how) {
    if (!member.command->can_return || blame_ != Blame::kNone ||
        restarts_ >= supervision_.most_restarts) {
      return Accuse(member, blame, exit_status, how);
    }
    ++restarts_;
    member.loss = how;
  }

  void Observe(Member& member, Clock::time_point now) {
    Child& child = member.child;
    if (!child.alive()) return;
    child.Poll();
    if (phase_ == Phase::kEnding) return;  // From here on, the failures are our own doing.
    member.stopped_since =
        child.stopped() ? member.stopped_since.value_or(now) : std::optional<Clock::time_point>();
    if (member.stopped_since && now - *member.stopped_since >= supervision_.stop_timeout) {
      Lose(member, Blame::kStopped, 1, "was stopped by a signal");
    } else if (const int signal = child.fatal_signal()) {
      Lose(member, Blame::kKilled, kSignalStatus + signal, "was killed by " + SignalName(signal));
    } else if (member.has_returned && child.exit_status() == kBadInputStatus) {
      AccuseOfComingLate(member);
    } else if (const int status = child.exit_status()) {
      Accuse(member, status == kBadInputStatus ? Blame::kBadInput : Blame::kFailed, status,
             absl::StrCat("exited with status ", status));
    }
  }

  void Accuse(const Member& member, Blame blame, int exit_status, const std::string& what) {
    if (blame <= blame_) return;
    blame_ = blame;
    end_.exit_status = exit_status;
    end_.cause = absl::StrCat(member.command->name, " ", what);
    end_.log = member.command->log;
  }

  void Escalate(Clock::time_point now) {
    for (Member& member : members_) {
      if (!member.child.alive()) continue;
      // Its peers give up on a stopped process somewhat before we would.
      if (phase_ == Phase::kGrace && member.child.stopped()) {
        Accuse(member, Blame::kStopped, 1, "was stopped by a signal");
      }
      member.child.Signal(phase_ == Phase::kEnding ? SIGKILL : SIGTERM);
      member.signalled = true;
    }
    phase_ = Phase::kEnding;
    deadline_ = now + supervision_.grace;
  }

  const Supervision& supervision_;
  int64_t& restarts_;
  std::list<Member> members_;
  bool is_saving_ = false;
  std::optional<Clock::time_point> unneeded_since_;
  Phase phase_ = Phase::kRunning;
  Clock::time_point deadline_;
  Blame blame_ = Blame::kNone;
  JobEnd end_;
};

}  // namespace

absl::StatusOr<JobEnd> Supervise(std::span<const Command> commands,
                                 const Supervision& supervision) {
  SignalWatch signals;
  for (int64_t restarts = 0;; ++restarts) {
    Job job(supervision, restarts);
    for (const Command& command : commands) RETURN_IF_ERROR(job.Start(command));
    while (!job.Over()) {
      if (const int signal = signals.Wait(kRefreshPeriod); signal == SIGUSR1) {
        job.AskForSave();
      } else if (signal != 0) {
        job.Interrupt(signal, Clock::now());
      }
      RETURN_IF_ERROR(job.Advance(Clock::now()));
      if (supervision.refresh) supervision.refresh();
    }
    JobEnd end = job.Finish();
    end.restarts = restarts;
    if (!job.WantsRestart()) {
      if (end.exit_status != 0 && end.interruption == 0 && restarts > 0) {
        absl::StrAppend(&end.cause, ", after ", Counted(restarts, "restart"));
      }
      return end;
    }
    job.Say(absl::StrCat(end.cause, "; starting the job again (restart ", restarts + 1, " of ",
                         supervision.most_restarts, ")"));
    if (supervision.before_restart) supervision.before_restart();
    if (!supervision.restart_commands.empty()) commands = supervision.restart_commands;
  }
}

}  // namespace blockmap::launcher
