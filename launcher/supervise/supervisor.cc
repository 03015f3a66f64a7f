#include "launcher/supervise/supervisor.h"

#include <algorithm>
#include <csignal>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/epoch_folder.h"
#include "launcher/process/child.h"
#include "launcher/process/signal_watch.h"
#include "launcher/resize/service.h"
#include "launcher/supervise/log_files.h"
#include "plan/epoch.h"
#include "runtime/job/current_pservers.h"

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

SupervisionRules RulesOf(const Supervision& supervision) {
  SupervisionRules rules = supervision.rules;
  rules.can_start_joiners = supervision.joiner != nullptr;
  return rules;
}

// One start of a job.
class SupervisionLoop final : private PserverPool {
 public:
  SupervisionLoop(std::span<const Command> commands, const Supervision& supervision,
                  const JobEnd& earlier)
      : commands_(commands.begin(), commands.end()),
        supervision_(supervision),
        policy_(commands, RulesOf(supervision), earlier),
        running_(commands.size()) {}

  absl::StatusOr<SupervisionPolicy::Outcome> Run(SignalWatch& signals,
                                                 const std::optional<LauncherMailbox>& mailbox) {
    std::optional<ResizeService> resizes;
    if (mailbox) resizes.emplace(*mailbox, static_cast<PserverPool&>(*this));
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
      if (resizes && epoch_ && policy_.is_running()) resizes->Advance(*epoch_);
    }
    return Finish();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Running {
    int64_t log_start = 0;  // Where this process began in its log.
    std::unique_ptr<Process> process;
    EventDecoder events;
    bool is_listening = false;
  };

  absl::Status Start(int index) {
    const Command& command = commands_[index];
    Running& running = running_[index];
    VLOG(1) << "starting " << command.name;
    running = {.log_start = LogSize(command.log)};
    ASSIGN_OR_RETURN(running.process, StartProcess(command));
    return absl::OkStatus();
  }

  // The next free index if that pserver has never run.
  int ProcessOf(int pserver) const {
    return static_cast<int>(
        std::ranges::find(commands_, std::optional(pserver), &Command::pserver) -
        commands_.begin());
  }

  Pserver Find(int index) const override {
    const int process = ProcessOf(index);
    if (process == std::ssize(commands_)) return {};
    const Running& running = running_[process];
    return {commands_[process].endpoint, commands_[process].log, running.process->alive(),
            running.is_listening};
  }

  // The job outlives a failure here, so nothing changes until the process has started.
  absl::Status StartJoining(int index, std::vector<std::string>& endpoints) override {
    if (!supervision_.joiner) return BadInput("launch cannot add pservers to a --pserver-command");
    ASSIGN_OR_RETURN(Command command, supervision_.joiner(index, endpoints));
    Running running = {.log_start = LogSize(command.log)};
    ASSIGN_OR_RETURN(running.process, StartProcess(command));
    endpoints[index] = command.endpoint;
    const int process = ProcessOf(index);
    policy_.OnJoinerStarted(process, command);
    commands_.resize(std::max<size_t>(commands_.size(), process + 1));
    running_.resize(commands_.size());
    commands_[process] = std::move(command);
    running_[process] = std::move(running);
    return absl::OkStatus();
  }

  bool DismissSurplus() override {
    Perform(policy_.DismissSurplus(Clock::now())).IgnoreError();  // Signals cannot fail.
    for (size_t process = 0; process < commands_.size(); ++process) {
      const bool is_surplus = commands_[process].pserver >= std::ssize(epoch_->is_present);
      if (is_surplus && running_[process].process->alive()) return false;
    }
    return true;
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
          OnEvent(index, event);
        }
      }
      states.push_back(running.process->state());
    }
    return states;
  }

  void OnEvent(int index, const Event& event) {
    const Command& command = commands_[index];
    policy_.OnEvent(index, event);
    supervision_.on_event(command, event);
    if (!command.pserver || event.role != command.name) return;
    running_[index].is_listening |= event.kind == Event::Kind::kListening;
    if (std::optional<JobEpoch> epoch = ParseEpoch(event, *command.pserver)) {
      OnEpoch(*std::move(epoch));
    }
  }

  void OnEpoch(JobEpoch epoch) {
    if (!supervision_.folder.empty()) {
      const absl::Status status =
          WriteEpoch(supervision_.folder, epoch.number, MapInForce(epoch.map, epoch.is_present));
      if (!status.ok()) supervision_.log(std::string(status.message()));
    }
    // Two coordinators' events may be read out of order. A script's next job counts from 1 again.
    if (epoch_ && epoch.number > 1 && epoch.number <= epoch_->number) return;
    epoch_ = std::move(epoch);
    policy_.OnEpoch(*epoch_);
    supervision_.on_epoch(*epoch_);
  }

  absl::Status Restart(int process) {
    running_[process].process.reset();
    supervision_.before_restart();
    const std::string start = absl::StrCat(kCurrentPserversVariable, "=");
    std::vector<std::string>& variables = commands_[process].variables;
    std::erase_if(variables, [&](const std::string& each) { return each.starts_with(start); });
    // By now none of the pservers that its command knows of may be left.
    if (epoch_ && epoch_->number > 1) {
      variables.push_back(start + absl::StrJoin(epoch_->map.pservers, ","));
    }
    return Start(process);
  }

  absl::Status Rejoin(int process) {
    running_[process].process.reset();
    supervision_.before_restart();
    const int index = *commands_[process].pserver;
    ASSIGN_OR_RETURN(commands_[process], supervision_.joiner(index, epoch_->map.pservers));
    return Start(process);
  }

  absl::Status Perform(const SupervisionPolicy::Actions& actions) {
    for (const SupervisorAction& action : actions) {
      switch (action.kind) {
        case SupervisorAction::Kind::kSignal:
          VLOG(1) << SignalName(action.signal) << " to " << commands_[action.process].name;
          running_[action.process].process->Signal(action.signal);
          break;
        case SupervisorAction::Kind::kRestart:
          RETURN_IF_ERROR(Restart(action.process));
          break;
        case SupervisorAction::Kind::kRejoin:
          RETURN_IF_ERROR(Rejoin(action.process));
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

  std::vector<Command> commands_;
  const Supervision& supervision_;
  SupervisionPolicy policy_;
  std::vector<Running> running_;
  std::optional<JobEpoch> epoch_;
};

}  // namespace

absl::StatusOr<JobEnd> Supervise(std::span<const Command> commands,
                                 const Supervision& supervision) {
  SignalWatch signals;
  AllowFilesForAJob();
  std::optional<LauncherMailbox> mailbox;
  // Without one the job runs all the same, and `resize` says that no launcher is there.
  if (!supervision.folder.empty()) {
    if (auto opened = LauncherMailbox::Open(supervision.folder); opened.ok()) {
      mailbox.emplace(*std::move(opened));
    }
  }
  std::vector<Command> restart_commands;
  for (JobEnd end = {.restarts = supervision.earlier_restarts};; ++end.restarts) {
    ASSIGN_OR_RETURN(const SupervisionPolicy::Outcome outcome,
                     SupervisionLoop(commands, supervision, end).Run(signals, mailbox));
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
    if (!supervision.restart_commands) continue;
    ASSIGN_OR_RETURN(restart_commands, supervision.restart_commands(end.restarts + 1));
    commands = restart_commands;
  }
}

}  // namespace blockmap::launcher
