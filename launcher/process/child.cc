#include "launcher/process/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "base/open_files.h"
#include "base/status.h"
#include "launcher/process/process_list.h"

namespace blockmap::launcher {
namespace {

// Above those that shell scripts use.
constexpr int kMinLifeline = 64;
// To start a child with, and then to read logs and /proc while it runs.
constexpr int kSpareFiles = 12;

// What exec takes.
class WordList {
 public:
  explicit WordList(std::vector<std::string> words) : words_(std::move(words)) {
    for (std::string& word : words_) pointers_.push_back(word.data());
    pointers_.push_back(nullptr);
  }
  char** get() { return pointers_.data(); }

 private:
  std::vector<std::string> words_;
  std::vector<char*> pointers_;
};

std::vector<std::string> EnvironmentWith(const std::vector<std::string>& changes) {
  std::vector<std::string> variables;
  for (char** each = environ; *each != nullptr; ++each) variables.emplace_back(*each);
  for (const std::string& change : changes) {
    const std::string start = change.substr(0, change.find('=')) + "=";
    std::erase_if(variables, [&](const std::string& old) { return absl::StartsWith(old, start); });
    if (absl::StrContains(change, '=')) variables.push_back(change);
  }
  return variables;
}

// The parent holds the pipe's only writing end. When that closes, the kernel signals the owner of
// the reading end, which is the child's group.
bool HoldLifeline(int reader) {
  int held = fcntl(reader, F_DUPFD, kMinLifeline);
  // The limit on open files may allow no number that high.
  if (held < 0) held = fcntl(reader, F_DUPFD, STDERR_FILENO + 1);
  return held >= 0 && fcntl(held, F_SETOWN, -getpid()) == 0 &&
         fcntl(held, F_SETSIG, SIGKILL) == 0 && fcntl(held, F_SETFL, O_ASYNC) == 0;
}

// If the parent had closed `target`, `source` may be that one, and dup2 then leaves its flag set.
bool Redirect(int source, int target) {
  return dup2(source, target) >= 0 && fcntl(target, F_SETFD, 0) == 0;
}

// Runs between fork and exec, so it must not allocate or lock. Returns an errno value.
int Exec(char** arguments, char** variables, Child::Streams streams, int lifeline, int events,
         pid_t parent) {
  if (setpgid(0, 0) != 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) return errno;
  if (getppid() != parent) return ESRCH;  // It died before the line above.
  if (!HoldLifeline(lifeline) || fcntl(events, F_SETFD, 0) != 0 ||
      !Redirect(streams.log, STDERR_FILENO) ||
      !Redirect(streams.talk >= 0 ? streams.talk : streams.log, STDOUT_FILENO)) {
    return errno;
  }
  // A request for a checkpoint must not kill a process that is still starting.
  std::signal(SIGUSR1, SIG_IGN);
  for (const int signal : {SIGUSR2, SIGPIPE}) std::signal(signal, SIG_DFL);
  const int input = streams.talk >= 0 ? streams.talk : open("/dev/null", O_RDONLY | O_CLOEXEC);
  if (!Redirect(input, STDIN_FILENO)) return errno;
  environ = variables;  // execvpe would search the parent's PATH.
  execvp(arguments[0], arguments);
  return errno;
}

absl::Status CannotStart(const Command& command, int error) {
  return absl::UnavailableError(
      absl::StrCat("cannot start ", command.name, ": ", std::generic_category().message(error)));
}

}  // namespace

absl::StatusOr<Child> Child::Start(const Command& command) {
  FileDescriptor log(open(command.log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (log.get() < 0) return FileError("write", command.log, errno);
  if (command.is_ours) return Start(command, {.log = log.get()});
  ASSIGN_OR_RETURN(Pipe pipe, MakeOutputPipe());
  ASSIGN_OR_RETURN(Child child, Start(command, {.log = pipe.writer.get()}));
  child.log_pipe_.emplace(std::move(pipe.reader), std::move(log));
  return child;
}

absl::StatusOr<Child> Child::Start(const Command& command, Streams streams) {
  RETURN_IF_ERROR(InContext("cannot start " + command.name, CheckCanOpenFiles(kSpareFiles)));
  WordList arguments(command.arguments);
  ASSIGN_OR_RETURN(EventReader events, EventReader::Create());
  std::vector<std::string> changes = command.variables;
  changes.push_back(absl::StrCat(kEventsVariable, "=", events.variable()));
  WordList variables(EnvironmentWith(changes));
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return CannotStart(command, errno);
  const FileDescriptor childs_lifeline(ends[0]);
  FileDescriptor lifeline(ends[1]);

  // A successful exec closes the pipe. A failed one writes its errno there.
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return CannotStart(command, errno);
  const FileDescriptor reader(ends[0]);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  int error = errno;
  if (pid == 0) {
    error = Exec(arguments.get(), variables.get(), streams, childs_lifeline.get(),
                 events.descriptor(), parent);
    _exit(write(ends[1], &error, sizeof error) < 0 ? 126 : 127);
  }
  close(ends[1]);
  if (pid < 0) return CannotStart(command, error);
  Child child(pid, std::move(lifeline), std::move(events));
  if (TEMP_FAILURE_RETRY(read(reader.get(), &error, sizeof error)) > 0) {
    return InContext(command.name, FileError("run", command.arguments[0], error));
  }
  return child;
}

Child::Child(pid_t pid, FileDescriptor lifeline, EventReader events)
    : pid_(pid), lifeline_(std::move(lifeline)), events_(std::move(events)), memory_(pid) {}

Child::Child(Child&& other) noexcept
    : pid_(other.pid_),
      lifeline_(std::move(other.lifeline_)),
      events_(std::move(other.events_)),
      memory_(other.memory_),
      log_pipe_(std::move(other.log_pipe_)),
      waits_for_group_(other.waits_for_group_) {
  state_ = std::exchange(other.state_, {.is_alive = false});
}

Child::~Child() {
  if (alive()) Reap();
}

void Child::Poll() {
  if (!alive()) return;
  if (log_pipe_) log_pipe_->Drain();
  siginfo_t change{};
  if (waitid(P_PID, pid_, &change, WSTOPPED | WCONTINUED | WNOHANG) == 0 && change.si_pid != 0) {
    state_.is_stopped = change.si_code == CLD_STOPPED;
  }
  change = {};
  if (waitid(P_PID, pid_, &change, WEXITED | WNOHANG | WNOWAIT) == 0 && change.si_pid != 0) {
    // A wrapping shell dies of the signal at once, while its command may still be saving.
    if (!waits_for_group_ || !GroupHasLivingMember(pid_)) Reap();
    return;
  }
  state_.peak_bytes = memory_.Update();
}

void Child::Signal(int signal) {
  if (!alive()) return;
  if (signal != SIGUSR1 && signal != SIGUSR2) waits_for_group_ = signal != SIGKILL;
  kill(-pid_, signal);
  kill(-pid_, SIGCONT);
}

// The group is killed first: until its leader is reaped, its id cannot be someone else's.
void Child::Reap() {
  kill(-pid_, SIGKILL);
  kill(pid_, SIGKILL);  // It may have left the group.
  int status = 0;
  rusage usage{};
  TEMP_FAILURE_RETRY(wait4(pid_, &status, 0, &usage));
  if (log_pipe_) log_pipe_->Drain();
  log_pipe_.reset();
  if (WIFSIGNALED(status)) state_.fatal_signal = WTERMSIG(status);
  if (WIFEXITED(status)) state_.exit_status = WEXITSTATUS(status);
  state_.peak_bytes = memory_.Finish(usage.ru_maxrss << 10);
  state_.end_microseconds =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  state_.is_alive = false;
}

absl::StatusOr<Pipe> MakeOutputPipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return FileError("make", "a pipe", errno);
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return Pipe{FileDescriptor(ends[0]), FileDescriptor(ends[1])};
}

void AllowFilesForAJob() {
  // Children inherit it, and some programs close every possible descriptor.
  RaiseOpenFileLimit(1 << 16);
}

}  // namespace blockmap::launcher
