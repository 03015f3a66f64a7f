// Runs a job on this machine, over ssh, or on the tasks of srun or mpirun.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "launcher/launch/job.h"
#include "launcher/supervise/supervisor.h"

namespace blockmap::launcher {

// Says on standard error why it failed, since under mpirun it may not live to tell afterwards.
JobEnd Launch(LaunchOptions options);

// A shell command for each process.
absl::StatusOr<std::string> DescribeLaunch(LaunchJob job);

}  // namespace blockmap::launcher
