#include "launcher/supervise/supervisor.h"

#include <csignal>
#include <fstream>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/process/child.h"
#include "launcher/process/signal_watch.h"
#include "launcher/supervise/log_files.h"

namespace blockmap::launcher {
namespace {

constexpr std::chrono::milliseconds kPollPeriod(100);
constexpr int kLogEndLines = 10;
// Enough to reach back to the innermost frame of a stack trace.
constexpr int kLogEndLinesOfACrash = 50;

bool HasCrashed(const ProcessState& state) {
  const int signal = state.fatal_signal;
  return signal == SIGSEGV || signal == SIGABRT || signal == SIGBUS || signal == SIGFPE ||
         signal == SIGILL;
}

absl::StatusOr<std::unique_ptr<Process>> StartProcess(const Command& command) {
  if (command.host != nullptr) return command.host->Start(command);
  ASSIGN_OR_RETURN(Child child, Child::Start(command));
  return std::make_unique<Child>(std::move(child));
}

// One start of a job.
class SupervisionLoop {
 public:
  SupervisionLoop(std::span<const Command> commands, const Supervision& supervision,
                  const JobEnd& earlier)
      : commands_(commands),
        supervision_(supervision),
        policy_(commands, supervision.rules, earlier),
        running_(commands.size()) {}

  absl::StatusOr<SupervisionPolicy::Outcome> Run(SignalWatch& signals) {
    using Clock = std::chrono::steady_clock;
    for (int index = 0; index < std::ssize(commands_); ++index) RETURN_IF_ERROR(Start(index));
    while (!policy_.IsOver()) {
      if (const int signal = signals.Wait(kPollPeriod, Awaited())) {
        // The answer may have to come from another host, which must not hold up a hurried end.
        const bool may_save = signal == SIGUSR1 || (signal != SIGQUIT && policy_.is_running());
        const Clock::time_point now = Clock::now();
        RETURN_IF_ERROR(Perform(policy_.OnSignal(signal, may_save && supervision_.saves(), now)));
      }
      const std::vector<ProcessState> states = Poll();
      RETURN_IF_ERROR(Perform(policy_.OnStates(states, Clock::now())));
    }
    return Finish();
  }

 private:
  struct Running {
    int64_t log_start = 0;  // Where this process began in its log.
    std::unique_ptr<Process> process;
    EventDecoder events;
  };

  absl::Status Start(int index) {
    const Command& command = commands_[index];
    Running& running = running_[index];
    VLOG(1) << "starting " << command.name;
    running = {.log_start = LogSize(command.log)};
    ASSIGN_OR_RETURN(running.process, StartProcess(command));
    return absl::OkStatus();
  }

  std::vector<pollfd> Awaited() const {
    std::vector<pollfd> descriptors;
    for (const Running& running : running_) {
      const int descriptor = running.process->awaited();
      if (descriptor >= 0) descriptors.push_back({.fd = descriptor, .events = POLLIN});
    }
    return descriptors;
  }

  // Events are taken after the state, so that none is missing from a process that has ended.
  std::vector<ProcessState> Poll() {
    std::vector<ProcessState> states;
    for (int index = 0; index < std::ssize(running_); ++index) {
      Running& running = running_[index];
      if (running.process->alive()) {
        running.process->Poll();
        for (const Event& event : running.events.Feed(running.process->TakeEventBytes())) {
          policy_.OnEvent(index, event);
          supervision_.on_event(commands_[index], event);
        }
      }
      states.push_back(running.process->state());
    }
    return states;
  }

  absl::Status Perform(const SupervisionPolicy::Actions& actions) {
    for (const SupervisorAction& action : actions) {
      switch (action.kind) {
        case SupervisorAction::Kind::kSignal:
          VLOG(1) << SignalName(action.signal) << " to " << commands_[action.process].name;
          running_[action.process].process->Signal(action.signal);
          break;
        case SupervisorAction::Kind::kRestart:
          running_[action.process].process.reset();
          supervision_.before_restart();
          RETURN_IF_ERROR(Start(action.process));
          break;
        case SupervisorAction::Kind::kLog:
          supervision_.log(action.message);
          break;
      }
    }
    return absl::OkStatus();
  }

  // Quotes the log at fault, and tells the logs of those that were ended why they break off.
  SupervisionPolicy::Outcome Finish() const {
    SupervisionPolicy::Outcome outcome = policy_.Conclude();
    JobEnd& end = outcome.end;
    if (outcome.culprit) {
      const Running& culprit = running_[*outcome.culprit];
      const int lines = HasCrashed(culprit.process->state()) ? kLogEndLinesOfACrash : kLogEndLines;
      end.log = commands_[*outcome.culprit].log;
      end.log_end = LastLines(end.log, lines, culprit.log_start);
    }
    for (const int index : outcome.ended_by_supervisor) {
      std::ofstream(commands_[index].log, std::ios::app)
          << "supervisor: ended this process because "
          << (end.cause.empty() ? "every trainer has succeeded" : end.cause) << '\n';
    }
    return outcome;
  }

  const std::span<const Command> commands_;
  const Supervision& supervision_;
  SupervisionPolicy policy_;
  std::vector<Running> running_;
};

}  // namespace

absl::StatusOr<JobEnd> Supervise(std::span<const Command> commands,
                                 const Supervision& supervision) {
  SignalWatch signals;
  AllowFilesForAJob();
  for (JobEnd end = {.restarts = supervision.earlier_restarts};; ++end.restarts) {
    ASSIGN_OR_RETURN(const SupervisionPolicy::Outcome outcome,
                     SupervisionLoop(commands, supervision, end).Run(signals));
    end = outcome.end;
    if (!outcome.wants_restart) {
      if (end.exit_status != 0 && end.interruption == 0 && end.restarts > 0) {
        absl::StrAppend(&end.cause, ", after ", Counted(end.restarts, "restart"));
      }
      return end;
    }
    if (end.has_lost_a_host) return end;
    supervision.log(RestartNotice(end, supervision.rules.max_restarts));
    supervision.before_restart();
    supervision.before_job_restart();
    if (!supervision.restart_commands.empty()) commands = supervision.restart_commands;
  }
}

}  // namespace blockmap::launcher
