#include "launcher/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <system_error>
#include <utility>

#include "transpiler/base/files.h"
#include "transpiler/base/status.h"

namespace blockmap::launcher {
namespace {

// Runs between fork and exec, so it must not allocate or lock. Returns an errno value.
int Become(char* const* arguments, int log, pid_t parent) {
  if (setpgid(0, 0) != 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) return errno;
  if (getppid() != parent) return ESRCH;  // It died before the line above.
  if (dup2(log, STDOUT_FILENO) < 0 || dup2(log, STDERR_FILENO) < 0) return errno;
  // If the parent had closed one of the two, `log` is that one, and dup2 has left its flag set.
  if (fcntl(STDOUT_FILENO, F_SETFD, 0) != 0 || fcntl(STDERR_FILENO, F_SETFD, 0) != 0) return errno;
  // A request for a checkpoint must not kill a process that is still starting.
  if (std::signal(SIGUSR1, SIG_IGN) == SIG_ERR) return errno;
  close(STDIN_FILENO);
  if (open("/dev/null", O_RDONLY) != STDIN_FILENO) return errno;
  execv(arguments[0], arguments);
  return errno;
}

absl::Status CannotStart(const Command& command, int error) {
  return absl::UnavailableError(
      absl::StrCat("cannot start ", command.name, ": ", std::generic_category().message(error)));
}

}  // namespace

absl::StatusOr<Child> Child::Start(const Command& command) {
  const FileDescriptor log(
      open(command.log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (log.get() < 0) return FileError("write", command.log, errno);
  std::vector<std::string> words = command.arguments;
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  // A successful exec closes the pipe. A failed one writes its errno there.
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return CannotStart(command, errno);
  const FileDescriptor reader(ends[0]);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  int error = errno;
  if (pid == 0) {
    error = Become(arguments.data(), log.get(), parent);
    _exit(write(ends[1], &error, sizeof error) < 0 ? 126 : 127);
  }
  close(ends[1]);
  if (pid < 0) return CannotStart(command, error);
  Child child(pid);
  if (TEMP_FAILURE_RETRY(read(reader.get(), &error, sizeof error)) > 0) {
    return InContext(command.name, FileError("run", command.arguments[0], error));
  }
  return child;
}

Child::Child(Child&& other) noexcept
    : pid_(std::exchange(other.pid_, 0)),
      stopped_(other.stopped_),
      fatal_signal_(other.fatal_signal_),
      exit_status_(other.exit_status_) {}

Child::~Child() {
  if (alive()) Reap();
}

void Child::Poll() {
  if (!alive()) return;
  siginfo_t change{};
  if (waitid(P_PID, pid_, &change, WSTOPPED | WCONTINUED | WNOHANG) == 0 && change.si_pid != 0) {
    stopped_ = change.si_code == CLD_STOPPED;
  }
  change = {};
  if (waitid(P_PID, pid_, &change, WEXITED | WNOHANG | WNOWAIT) == 0 && change.si_pid != 0) Reap();
}

void Child::Signal(int signal) const {
  if (!alive()) return;
  kill(-pid_, signal);
  kill(-pid_, SIGCONT);
}

// The group is killed first: until its leader is reaped, its id cannot be someone else's.
void Child::Reap() {
  kill(-pid_, SIGKILL);
  kill(pid_, SIGKILL);  // It may have left the group.
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  if (WIFSIGNALED(status)) fatal_signal_ = WTERMSIG(status);
  if (WIFEXITED(status)) exit_status_ = WEXITSTATUS(status);
  pid_ = 0;
}

}  // namespace blockmap::launcher
