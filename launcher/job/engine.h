// What srun and mpirun tell a task.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launcher/job/membership.h"

namespace blockmap::launcher {

struct EngineTask {
  int rank = 0;
  int tasks = 1;
  std::string job;  // The same in all tasks, and in no other start.
  bool is_on_one_machine = false;
  bool is_bound_by_default = false;  // To cores that the user did not choose.

  bool operator==(const EngineTask&) const = default;
};

// The command lines of this process's parent, of that one's parent, and so on.
using CommandLines = std::vector<std::vector<std::string>>;
CommandLines CommandsOfAncestors();

// Absent outside a step of Slurm or a job of MPI. Some engines say a fact only in their daemon's
// arguments, and `ancestors` is called for those.
std::optional<EngineTask> FindEngineTask(
    const Environment& environment,
    const std::function<CommandLines()>& ancestors = CommandsOfAncestors);

bool IsRequeued(const Environment& environment);

// Lets this process run on every core that its control group allows.
void UnbindFromCores();

}  // namespace blockmap::launcher
