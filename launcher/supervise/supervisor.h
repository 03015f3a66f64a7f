// Runs the processes of a job and leaves none behind. policy.h decides, and this carries it out.
#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/event.h"
#include "launcher/process/process.h"
#include "launcher/supervise/job_end.h"
#include "launcher/supervise/policy.h"

namespace blockmap::launcher {

struct Supervision {
  SupervisionRules rules;
  // Whether a pserver saves a checkpoint on SIGUSR1, and ours stop by themselves on SIGTERM
  // once it has. They are given as long as that takes. It is asked when a signal comes, since
  // pservers that wait for their plan do not know yet.
  std::function<bool()> saves = [] { return false; };
  int64_t earlier_restarts = 0;
  // If set, it keeps the map of each epoch, and `blockmap resize` finds the supervisor by it.
  std::filesystem::path folder;
  // What takes the place of the commands when all are started again. Null: the same.
  std::function<absl::StatusOr<std::vector<Command>>(int64_t restarts)> restart_commands;
  // The command of a pserver that joins the running job, whose pservers are at `endpoints`. If it
  // cannot have `endpoints[index]`, or that is empty, it gets another. Null if there is none.
  std::function<absl::StatusOr<Command>(int index, std::vector<std::string> endpoints)> joiner;
  std::function<void()> before_restart = [] {};  // Of one process, or of all.
  // These three must not wait. The first is told of restarts and signals.
  std::function<void(const std::string& message)> log = [](const std::string&) {};
  std::function<void(const Command&, const Event&)> on_event = [](const Command&, const Event&) {};
  std::function<void(const JobEpoch&)> on_epoch = [](const JobEpoch&) {};
};

// Returns once every process has ended. SIGINT, SIGTERM and SIGHUP end them meanwhile, and SIGQUIT
// or a later SIGINT or SIGTERM does so at once. Fails only if a process cannot be started.
absl::StatusOr<JobEnd> Supervise(std::span<const Command> commands, const Supervision& supervision);

}  // namespace blockmap::launcher
