// Runs the processes of a job and leaves none behind.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/process/process.h"

namespace blockmap::launcher {

inline constexpr int kBadInputStatus = 2;  // The exit status of a process that refuses its input.
inline constexpr int kSignalStatus = 128;  // Plus the signal, as a shell reports a death.

struct Supervision {
  // A process that stays stopped for so long has failed.
  std::chrono::milliseconds stop_timeout = std::chrono::seconds(20);
  // After a failure the others have so long to say why and exit, and so long again after SIGTERM.
  std::chrono::milliseconds grace = std::chrono::seconds(2);
  // Whether the first process saves a checkpoint on SIGUSR1, and ours stop by themselves on SIGTERM
  // once it has. They are given as long as that takes. It is asked when a signal comes, since
  // pservers that wait for their plan do not know yet.
  std::function<bool()> saves = [] { return false; };
  bool stops_on_usr1 = false;
  std::optional<int64_t> most_bytes;  // Of one process's peak.
  // How often in all processes that are killed or stay stopped are started again.
  int64_t most_restarts = 0;
  int64_t earlier_restarts = 0;
  // What takes the place of the commands when all are started again. Empty: the same.
  std::span<const Command> restart_commands;
  std::function<void()> before_restart;  // Of one process, or of all.
  std::function<void()> before_job_restart;
  // If set, is told of restarts and signals. It must not wait.
  std::function<void(const std::string& message)> log;
};

struct JobEnd {
  int exit_status = 0;   // Of the process at fault, or 128 plus a signal. 0 if all went well.
  int interruption = 0;  // The signal with which the supervisor was told to end the job, if any.
  std::string cause;     // "trainer 1 was killed by SIGKILL"
  std::filesystem::path log;  // Of the process at fault.
  std::vector<std::string> log_end;
  int64_t restarts = 0;
  bool is_out_of_memory = false;
  bool has_lost_a_host = false;  // Starting again is then for the caller, who has to find one.
  std::map<std::string, int64_t> peak_bytes;  // By the commands' names.
};

// Returns once every process has ended. SIGINT, SIGTERM and SIGHUP end them meanwhile, and SIGQUIT
// or a later SIGINT or SIGTERM does so at once. Fails only if a process cannot be started.
absl::StatusOr<JobEnd> Supervise(std::span<const Command> commands, const Supervision& supervision);

// Of a job that this signal has ended.
JobEnd EndBySignal(int signal);

// Its cause, and the end of the log at fault.
std::string FailureText(const JobEnd& end);

// "...; starting the job again (restart 1 of 3)", for one that has ended so.
std::string RestartNotice(const JobEnd& end, int64_t most_restarts);

}  // namespace blockmap::launcher
