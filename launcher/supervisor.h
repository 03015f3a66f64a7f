// Runs the processes of a job on this machine, and leaves none behind.
#pragma once

#include <chrono>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/child.h"

namespace blockmap::launcher {

inline constexpr int kBadInputStatus = 2;  // The exit status of a process that refuses its input.

struct Supervision {
  // A process that stays stopped for so long has failed.
  std::chrono::milliseconds stop_timeout = std::chrono::seconds(20);
  // After a failure the others have so long to say why and exit, and so long again after SIGTERM.
  std::chrono::milliseconds grace = std::chrono::seconds(2);
  // If set, is called about ten times a second, and once after the last process has ended.
  std::function<void()> refresh;
  // The first process saves a checkpoint on SIGUSR1, and all of them stop by themselves on SIGTERM,
  // once they have. They are given as long as that takes.
  bool saves = false;
  // How often in all processes that are killed or stay stopped are started again.
  int64_t most_restarts = 0;
  // What takes the place of the commands when all are started again. Empty: the same.
  std::span<const Command> restart_commands;
  std::function<void()> before_restart;
  // If set, is told of restarts and signals.
  std::function<void(const std::string& message)> log;
};

struct JobEnd {
  int exit_status = 0;   // Of the process at fault, or 128 plus a signal. 0 if all went well.
  int interruption = 0;  // The signal with which the supervisor was told to end the job, if any.
  std::string cause;     // "trainer 1 was killed by SIGKILL"
  std::filesystem::path log;  // Of the process at fault.
  std::vector<std::string> log_end;
  int64_t restarts = 0;
};

// Returns once every process has ended. SIGINT, SIGTERM and SIGHUP end them meanwhile, and a second
// such signal does so at once. Fails only if a process cannot be started.
absl::StatusOr<JobEnd> Supervise(std::span<const Command> commands, const Supervision& supervision);

}  // namespace blockmap::launcher
