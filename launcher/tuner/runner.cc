#include "launcher/tuner/runner.h"

#include <optional>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/status.h"
#include "launcher/process/child.h"
#include "launcher/supervise/job_end.h"
#include "launcher/supervise/log_files.h"

namespace blockmap::tuner {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kLookPeriod = 25ms;
// `launch` kills what does not end within seconds, so this is only for a `launch` that hangs.
constexpr auto kPatience = 30s;
constexpr int kMaxMessageLines = 5;

}  // namespace

absl::StatusOr<int> Runner::Run(const Words& words, const std::filesystem::path& log,
                                absl::FunctionRef<bool()> should_stop) {
  const absl::Status interrupted = absl::CancelledError("interrupted");
  if (Interruption() != 0) return interrupted;
  launcher::Command command = {.name = "blockmap " + words[0], .arguments = words, .log = log};
  command.arguments.insert(command.arguments.begin(), executable_);
  ASSIGN_OR_RETURN(launcher::Child child, launcher::Child::Start(command));
  Clock::time_point deadline = Clock::time_point::max();
  while (child.alive()) {
    const bool is_signalled = Wait(kLookPeriod);
    child.Poll();
    if (!child.alive()) break;
    const bool is_stopping = deadline != Clock::time_point::max();
    if (is_signalled || (!is_stopping && should_stop())) {
      child.Signal(SIGTERM);  // A second one makes `launch` hurry.
      if (!is_stopping) deadline = Clock::now() + kPatience;
    }
    if (Clock::now() >= deadline) child.Signal(SIGKILL);
  }
  // A batch system signals all processes at once, and the command's end then says nothing of it.
  if (Interruption() != 0) return interrupted;
  return child.fatal_signal() != 0 ? launcher::kSignalStatus + child.fatal_signal()
                                   : child.exit_status();
}

absl::Status Runner::RunToSuccess(const Words& words, const std::filesystem::path& log) {
  RETURN_IF_ERROR(WriteFile(log, ""));
  ASSIGN_OR_RETURN(const int status, Run(words, log, [] { return false; }));
  if (status == 0) return absl::OkStatus();
  const std::string said = absl::StrJoin(launcher::LastLines(log, kMaxMessageLines), "\n  ");
  const std::string message =
      absl::StrCat(words[0], ": ", said.empty() ? absl::StrCat("ended with status ", status) : "",
                   absl::StripPrefix(said, "blockmap: "));
  return status == launcher::kBadInputStatus ? BadInput(message) : absl::AbortedError(message);
}

int Runner::Interruption() {
  Wait(0ms);
  return interruption_;
}

bool Runner::Wait(std::chrono::milliseconds most) {
  const int signal = signals_.Wait(most);
  if (signal == 0 || signal == SIGUSR1) return false;
  if (interruption_ == 0) interruption_ = signal;
  return true;
}

}  // namespace blockmap::tuner
