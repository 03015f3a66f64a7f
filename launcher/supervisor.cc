#include "launcher/supervisor.h"

#include <algorithm>
#include <csignal>
#include <cstring>
#include <fstream>
#include <optional>

#include "launcher/log_files.h"
#include "launcher/signal_watch.h"
#include "transpiler/base/status.h"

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
  explicit Job(const Supervision& supervision) : supervision_(supervision) {}

  absl::Status Start(const Command& command) {
    ASSIGN_OR_RETURN(Child child, Child::Start(command));
    members_.push_back({&command, std::move(child)});
    return absl::OkStatus();
  }

  bool Over() const {
    return std::ranges::none_of(members_, [](const Member& m) { return m.child.alive(); });
  }

  void Interrupt(int signal, Clock::time_point now) {
    if (end_.interruption == 0) end_.interruption = signal;
    if (phase_ == Phase::kRunning) {
      end_.exit_status = kSignalStatus + signal;
      end_.cause = "the job was ended by " + SignalName(signal);
    }
    Escalate(now);
  }

  void Advance(Clock::time_point now) {
    for (Member& member : members_) Observe(member, now);
    if (phase_ == Phase::kRunning) {
      if (blame_ == Blame::kNone) return;
      phase_ = Phase::kGrace;
      deadline_ = now + supervision_.grace;
    }
    const bool nobody_can_speak = std::ranges::all_of(
        members_, [](const Member& m) { return !m.child.alive() || m.child.stopped(); });
    if (now >= deadline_ || (phase_ == Phase::kGrace && nobody_can_speak)) Escalate(now);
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
  };

  void Observe(Member& member, Clock::time_point now) {
    Child& child = member.child;
    if (!child.alive()) return;
    child.Poll();
    if (phase_ == Phase::kEnding) return;  // From here on, the failures are our own doing.
    member.stopped_since =
        child.stopped() ? member.stopped_since.value_or(now) : std::optional<Clock::time_point>();
    if (member.stopped_since && now - *member.stopped_since >= supervision_.stop_timeout) {
      Accuse(member, Blame::kStopped, 1, "was stopped by a signal");
    } else if (const int signal = child.fatal_signal()) {
      Accuse(member, Blame::kKilled, kSignalStatus + signal, "was killed by " + SignalName(signal));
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
  std::vector<Member> members_;
  Phase phase_ = Phase::kRunning;
  Clock::time_point deadline_;
  Blame blame_ = Blame::kNone;
  JobEnd end_;
};

}  // namespace

absl::StatusOr<JobEnd> Supervise(std::span<const Command> commands,
                                 const Supervision& supervision) {
  SignalWatch signals;
  Job job(supervision);
  for (const Command& command : commands) RETURN_IF_ERROR(job.Start(command));
  while (!job.Over()) {
    if (const int signal = signals.Wait(kRefreshPeriod)) job.Interrupt(signal, Clock::now());
    job.Advance(Clock::now());
    if (supervision.refresh) supervision.refresh();
  }
  return job.Finish();
}

}  // namespace blockmap::launcher
