// What srun and mpirun tell a task.
#pragma once

#include <optional>
#include <string>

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

// Absent outside a step of Slurm or a job of Open MPI.
std::optional<EngineTask> FindEngineTask(const Environment& environment);

bool IsRequeued(const Environment& environment);

// Lets this process run on every core that its control group allows.
void UnbindFromCores();

}  // namespace blockmap::launcher
