#include "launcher/supervise/supervisor.h"

#include <algorithm>
#include <csignal>
#include <cstring>
#include <fstream>
#include <list>
#include <optional>

#include "base/status.h"
#include "base/text.h"
#include "launcher/process/child.h"
#include "launcher/process/signal_watch.h"
#include "launcher/supervise/log_files.h"
#include "runtime/job/dismissal.h"

namespace blockmap::launcher {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kPollPeriod(100);
// `timeout` signals its command and then its group, and a shell passes on its terminal's signals.
constexpr std::chrono::seconds kSignalEcho(1);
// A kill that is seen so long after a failure did not cause it.
constexpr std::chrono::seconds kKillWindow(1);
// So that the pserver's log has arrived from its host.
constexpr std::chrono::seconds kJoinNoticeDelay(1);
constexpr int kLogEndLines = 10;
// A wrapping script says so that its command was killed.
constexpr int kKilledStatus = kSignalStatus + SIGKILL;

bool IsKilled(const ProcessState& state) {
  return state.fatal_signal != 0 || state.exit_status == kKilledStatus;
}

std::string SignalName(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? absl::StrCat("SIG", name) : absl::StrCat("signal ", signal);
}

// A failure makes the peers fail too, and they may well exit first. So the process at fault is the
// first with the strongest kind of failure. Nothing else brings about bad input, and no restart
// mends it.
enum class Blame { kNone, kOursFailed, kFailed, kStopped, kKilled, kLost, kBadInput, kOutOfMemory };

absl::StatusOr<std::unique_ptr<Process>> StartProcess(const Command& command) {
  if (command.host != nullptr) return command.host->Start(command);
  ASSIGN_OR_RETURN(Child child, Child::Start(command));
  return std::make_unique<Child>(std::move(child));
}

class Job {
 public:
  // `life` has the restarts and peaks of the job's earlier starts, and gets this one's.
  Job(const Supervision& supervision, JobEnd& life) : supervision_(supervision), life_(life) {}

  absl::Status Start(const Command& command) {
    const int64_t log_start = LogSize(command.log);
    ASSIGN_OR_RETURN(std::unique_ptr<Process> process, StartProcess(command));
    members_.push_back({&command, std::move(process), log_start});
    return absl::OkStatus();
  }

  // Whether starting all processes again could mend the failure.
  bool WantsRestart() const {
    return end_.interruption == 0 && life_.restarts < supervision_.most_restarts &&
           (blame_ == Blame::kKilled || blame_ == Blame::kStopped || blame_ == Blame::kLost);
  }

  void OnSignal(int signal, Clock::time_point now) {
    if (signal != SIGUSR1) {
      const bool is_echo = end_.interruption != 0 && signal != SIGQUIT &&
                           (signal == SIGHUP || now - interrupted_at_ < kSignalEcho);
      if (!is_echo) Interrupt(signal, now);
      return;
    }
    if (supervision_.stops_on_usr1) {
      if (phase_ == Phase::kRunning) Interrupt(signal, now);
      return;
    }
    if (supervision_.saves()) return members_.front().process->Signal(SIGUSR1);
    if (std::ranges::all_of(members_, [](const Member& m) { return m.command->is_ours; })) {
      Say("SIGUSR1 is ignored, since the job has no checkpoints");
    }
    for (const Member& member : members_) member.process->Signal(SIGUSR1);
  }

  void Say(const std::string& message) const {
    if (supervision_.log) supervision_.log(message);
  }

  bool Over() const {
    return std::ranges::none_of(members_, [](const Member& m) { return m.process->alive(); });
  }

  std::vector<pollfd> Awaited() const {
    std::vector<pollfd> events;
    for (const Member& member : members_) {
      const int descriptor = member.process->awaited();
      if (descriptor >= 0) events.push_back({.fd = descriptor, .events = POLLIN});
    }
    return events;
  }

  absl::Status Advance(Clock::time_point now) {
    std::vector<Member*> living;
    for (Member& member : members_) {
      if (!member.process->alive()) continue;
      member.process->Poll();
      living.push_back(&member);
    }
    std::ranges::stable_sort(living, {},
                             [](const Member* m) { return m->process->state().end_microseconds; });
    for (Member* member : living) Observe(*member, now);
    if (blame_ != Blame::kNone && !failed_at_) failed_at_ = now;
    RETURN_IF_ERROR(ReplaceLost());
    Decide(now);
    return absl::OkStatus();
  }

  // Tells the logs of those that were ended why they break off.
  JobEnd Finish() {
    BlameWhoeverSaidSo();
    if (!end_.log.empty()) end_.log_end = LastLines(end_.log, kLogEndLines, log_start_);
    for (const Member& member : members_) {
      if (!member.signalled) continue;
      std::ofstream(member.command->log, std::ios::app)
          << "supervisor: ended this process because "
          << (end_.cause.empty() ? "every trainer has succeeded" : end_.cause) << '\n';
    }
    end_.restarts = life_.restarts;
    end_.peak_bytes = life_.peak_bytes;
    end_.is_out_of_memory = blame_ == Blame::kOutOfMemory;
    end_.has_lost_a_host = blame_ == Blame::kLost;
    return end_;
  }

 private:
  enum class Phase { kRunning, kGrace, kEnding };

  struct Member {
    const Command* command;
    std::unique_ptr<Process> process;
    int64_t log_start = 0;
    std::optional<Clock::time_point> stopped_since;
    bool signalled = false;
    bool has_returned = false;
    std::string loss;  // If set, how it was lost, and it is to be started again.
  };

  void Interrupt(int signal, Clock::time_point now) {
    if (end_.interruption == 0) {
      if (end_.cause.empty()) end_ = EndBySignal(signal);
      end_.interruption = signal;
      interrupted_at_ = now;
    }
    if (signal == SIGQUIT) phase_ = Phase::kEnding;
    is_saving_ = phase_ == Phase::kRunning && supervision_.saves();
    Escalate(now);
    if (!is_saving_) return;
    Say("saving a checkpoint before the job stops; a second signal ends it at once");
    deadline_ = Clock::time_point::max();
  }

  void Decide(Clock::time_point now) {
    // Only the first process can complete a save.
    if (is_saving_ && !members_.front().process->alive()) {
      is_saving_ = false;
      deadline_ = now + supervision_.grace;
      for (Member& member : members_) {
        if (!member.command->is_ours) AskToEnd(member);
      }
    }
    if (phase_ != Phase::kEnding) CheckReturned(now);
    // The others have nothing to say that is worth waiting for.
    if (phase_ != Phase::kEnding && (WantsRestart() || blame_ == Blame::kOutOfMemory)) {
      phase_ = Phase::kEnding;
      return Escalate(now);
    }
    if (phase_ == Phase::kRunning) {
      NoteEarlyExit(now);
      if (blame_ == Blame::kNone) return DismissUnneeded(now);
      phase_ = Phase::kGrace;
      deadline_ = now + supervision_.grace;
    }
    const bool nobody_can_speak = std::ranges::all_of(
        members_, [](const Member& m) { return !m.process->alive() || m.process->stopped(); });
    if (now >= deadline_ || (phase_ == Phase::kGrace && nobody_can_speak)) Escalate(now);
  }

  // Ours would wait in silence for a trainer that has succeeded at something else.
  void NoteEarlyExit(Clock::time_point now) {
    const Member& first = members_.front();
    const auto left = std::ranges::find_if(
        members_, [](const Member& m) { return !m.command->is_ours && !m.process->alive(); });
    if (has_checked_joins_ || blame_ != Blame::kNone || dismissed_at_ || !first.command->is_ours ||
        left == members_.end()) {
      return;
    }
    if (!first_exit_at_) first_exit_at_ = now;
    if (now - *first_exit_at_ < kJoinNoticeDelay) return;
    has_checked_joins_ = true;
    for (const std::string& line : LineFollower(first.command->log, first.log_start).NewLines()) {
      if (line.ends_with("every trainer has joined")) return;
    }
    Say(absl::StrCat(left->command->name, " has exited with status 0, but not every trainer has ",
                     "joined the job; the pservers wait for them until --connect-timeout"));
  }

  // Ours end by themselves, however long their last save takes. Others may serve for ever.
  void DismissUnneeded(Clock::time_point now) {
    const auto is_needed = [](const Member& m) {
      return m.process->alive() && !m.command->is_dismissible;
    };
    if (std::ranges::any_of(members_, is_needed)) return;
    for (const Member& member : members_) {
      if (!member.process->alive()) continue;
      if (member.command->is_ours) {
        if (!dismissed_at_) member.process->Signal(server::kDismissalSignal);
      } else if (dismissed_at_ && now - *dismissed_at_ >= supervision_.grace) {
        return Escalate(now);
      }
    }
    if (!dismissed_at_) dismissed_at_ = now;
  }

  // The other pservers have nothing to finish either, and may have taken this one's end amiss.
  void EndUnusedPservers(Clock::time_point now) {
    Say("no trainer has used the pservers");
    blame_ = Blame::kNone;
    end_ = {};
    phase_ = Phase::kEnding;
    deadline_ = now;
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
      return m.command->can_return || (!m.process->alive() && m.process->exit_status() == 0 &&
                                       m.process->fatal_signal() == 0);
    };
    if (!std::ranges::all_of(members_, is_past_needing)) return;
    if (!unneeded_since_) unneeded_since_ = now;
    for (const Member& member : members_) {
      const bool is_late = member.process->alive() ? now - *unneeded_since_ >= supervision_.grace
                                                   : member.process->exit_status() != 0;
      if (member.has_returned && is_late) AccuseOfComingLate(member);
    }
  }

  // The restart that it has used is then one of the whole job.
  void AccuseOfComingLate(const Member& member) {
    if (blame_ >= Blame::kKilled) return;
    --life_.restarts;
    Accuse(member, Blame::kKilled, 1, "came back too late");
  }

  void Lose(Member& member, Blame blame, int exit_status, const std::string& how) {
    if (!member.command->can_return || blame_ != Blame::kNone ||
        life_.restarts >= supervision_.most_restarts) {
      return Accuse(member, blame, exit_status, how);
    }
    ++life_.restarts;
    member.loss = how;
  }

  void Observe(Member& member, Clock::time_point now) {
    const ProcessState& state = member.process->state();
    int64_t& peak = life_.peak_bytes[member.command->name];
    peak = std::max(peak, state.peak_bytes);
    // Peers may well miss a host before its connection is given up.
    if (!state.host_loss.empty() && end_.interruption == 0) {
      return Accuse(member, Blame::kLost, 1, "was lost: " + state.host_loss);
    }
    if (phase_ == Phase::kEnding) return;  // From here on, the failures are our own doing.
    member.stopped_since = member.process->stopped() ? member.stopped_since.value_or(now)
                                                     : std::optional<Clock::time_point>();
    if (supervision_.most_bytes && peak > *supervision_.most_bytes) {
      Accuse(member, Blame::kOutOfMemory, 1,
             absl::StrCat("used ", BytesText(peak), ", more than --max-memory allows"));
    } else if (member.stopped_since && now - *member.stopped_since >= supervision_.stop_timeout) {
      Lose(member, Blame::kStopped, 1, "was stopped by a signal");
    } else if (dismissed_at_ && state.fatal_signal == server::kDismissalSignal) {
      EndUnusedPservers(now);
    } else if (IsKilled(state) && failed_at_ && now - *failed_at_ > kKillWindow) {
      return;
    } else if (state.fatal_signal != 0) {
      ObserveDeath(member, state.fatal_signal);
    } else if (state.exit_status != 0) {
      ObserveFailure(member, state.exit_status);
    }
  }

  void ObserveDeath(Member& member, int signal) {
    const std::string how = "was killed by " + SignalName(signal);
    // That is how many programs report an error, stock Paddle that of a peer among them.
    if (signal == SIGABRT && !member.command->is_ours) {
      return Accuse(member, Blame::kFailed, kSignalStatus + signal, how);
    }
    Lose(member, Blame::kKilled, kSignalStatus + signal, how);
  }

  void ObserveFailure(Member& member, int status) {
    const std::string how = absl::StrCat("exited with status ", status);
    if (status == kKilledStatus) return Lose(member, Blame::kKilled, status, how);
    if (!member.command->is_ours) return Accuse(member, Blame::kFailed, status, how);
    if (status != kBadInputStatus) return Accuse(member, Blame::kOursFailed, status, how);
    if (member.has_returned) return AccuseOfComingLate(member);
    Accuse(member, Blame::kBadInput, status, how);
  }

  void Accuse(const Member& member, Blame blame, int exit_status, const std::string& what) {
    if (blame <= blame_) return;
    blame_ = blame;
    NameAsCause(member, exit_status, what);
  }

  // It told the job of its failure, and may then have taken longer to exit than its victims.
  void BlameWhoeverSaidSo() {
    const Member& first = members_.front();
    if (blame_ != Blame::kFailed && blame_ != Blame::kOursFailed) return;
    if (!first.command->is_ours) return;
    const std::string name = FailedProcess(first.command->log, first.log_start);
    // Then it had a reason of its own, and came first.
    if (blame_ == Blame::kFailed && !TellsOfFailure(end_.log, log_start_, name)) return;
    for (const Member& member : members_) {
      if (member.command->name != name || member.command->log == end_.log) continue;
      const int status = member.process->exit_status();
      if (member.signalled || status == 0) return NameAsCause(member, end_.exit_status, "failed");
      return NameAsCause(member, status, absl::StrCat("exited with status ", status));
    }
  }

  void NameAsCause(const Member& member, int exit_status, const std::string& what) {
    end_.exit_status = exit_status;
    end_.cause = absl::StrCat(member.command->name, " ", what);
    end_.log = member.command->log;
    log_start_ = member.log_start;
  }

  void AskToEnd(Member& member) const {
    if (!member.process->alive()) return;
    const int given = end_.interruption;
    member.process->Signal(member.command->is_ours || given == 0 || given == SIGUSR1 ? SIGTERM
                                                                                     : given);
    member.signalled = true;
  }

  void Escalate(Clock::time_point now) {
    for (Member& member : members_) {
      if (!member.process->alive()) continue;
      // Its peers give up on a stopped process somewhat before we would.
      if (phase_ == Phase::kGrace && member.process->stopped()) {
        Accuse(member, Blame::kStopped, 1, "was stopped by a signal");
      }
      if (phase_ == Phase::kEnding) {
        member.process->Signal(SIGKILL);
        member.signalled = true;
      } else if (member.command->is_ours || !is_saving_) {  // A save needs the user's trainers.
        AskToEnd(member);
      }
    }
    phase_ = Phase::kEnding;
    deadline_ = now + supervision_.grace;
  }

  const Supervision& supervision_;
  JobEnd& life_;
  std::list<Member> members_;
  bool is_saving_ = false;
  bool has_checked_joins_ = false;
  Clock::time_point interrupted_at_;
  std::optional<Clock::time_point> failed_at_;
  std::optional<Clock::time_point> first_exit_at_;
  std::optional<Clock::time_point> unneeded_since_;
  std::optional<Clock::time_point> dismissed_at_;
  Phase phase_ = Phase::kRunning;
  Clock::time_point deadline_;
  Blame blame_ = Blame::kNone;
  JobEnd end_;
  int64_t log_start_ = 0;  // Where the process at fault began in its log.
};

}  // namespace

JobEnd EndBySignal(int signal) {
  return {.exit_status = kSignalStatus + signal,
          .interruption = signal,
          .cause = "the job was ended by " + SignalName(signal)};
}

std::string FailureText(const JobEnd& end) {
  std::string text = end.cause;
  if (!end.log.empty()) {
    absl::StrAppend(&text, ". Its log is ", Quote(end.log.string()),
                    end.log_end.empty() ? "" : ", which ends:");
  }
  for (const std::string& line : end.log_end) absl::StrAppend(&text, "\n  ", line);
  return text;
}

std::string RestartNotice(const JobEnd& end, int64_t most_restarts) {
  return absl::StrCat(end.cause, "; starting the job again (restart ", end.restarts + 1, " of ",
                      most_restarts, ")");
}

absl::StatusOr<JobEnd> Supervise(std::span<const Command> commands,
                                 const Supervision& supervision) {
  SignalWatch signals;
  AllowFilesForAJob();
  for (JobEnd life = {.restarts = supervision.earlier_restarts};; ++life.restarts) {
    Job job(supervision, life);
    for (const Command& command : commands) RETURN_IF_ERROR(job.Start(command));
    while (!job.Over()) {
      const int signal = signals.Wait(kPollPeriod, job.Awaited());
      if (signal != 0) job.OnSignal(signal, Clock::now());
      RETURN_IF_ERROR(job.Advance(Clock::now()));
    }
    JobEnd end = job.Finish();
    if (!job.WantsRestart()) {
      if (end.exit_status != 0 && end.interruption == 0 && end.restarts > 0) {
        absl::StrAppend(&end.cause, ", after ", Counted(end.restarts, "restart"));
      }
      return end;
    }
    if (end.has_lost_a_host) return end;
    job.Say(RestartNotice(end, supervision.most_restarts));
    if (supervision.before_restart) supervision.before_restart();
    if (supervision.before_job_restart) supervision.before_job_restart();
    if (!supervision.restart_commands.empty()) commands = supervision.restart_commands;
  }
}

}  // namespace blockmap::launcher
