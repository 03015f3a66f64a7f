// Runs the processes of a job and leaves none behind. policy.h decides, and this carries it out.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "base/event.h"
#include "launcher/process/process.h"
#include "launcher/supervise/job_end.h"
#include "launcher/supervise/policy.h"

namespace blockmap::launcher {

struct Supervision {
  SupervisionRules rules;
  // Whether the first process saves a checkpoint on SIGUSR1, and ours stop by themselves on SIGTERM
  // once it has. They are given as long as that takes. It is asked when a signal comes, since
  // pservers that wait for their plan do not know yet.
  std::function<bool()> saves = [] { return false; };
  int64_t earlier_restarts = 0;
  // What takes the place of the commands when all are started again. Empty: the same.
  std::span<const Command> restart_commands;
  std::function<void()> before_restart = [] {};  // Of one process, or of all.
  std::function<void()> before_job_restart = [] {};
  // These two must not wait. The first is told of restarts and signals.
  std::function<void(const std::string& message)> log = [](const std::string&) {};
  std::function<void(const Command&, const Event&)> on_event = [](const Command&, const Event&) {};
};

// Returns once every process has ended. SIGINT, SIGTERM and SIGHUP end them meanwhile, and SIGQUIT
// or a later SIGINT or SIGTERM does so at once. Fails only if a process cannot be started.
absl::StatusOr<JobEnd> Supervise(std::span<const Command> commands, const Supervision& supervision);

}  // namespace blockmap::launcher
