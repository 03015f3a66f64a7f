// How the tasks of srun or mpirun find rank 0: it leaves its address and a key in a shared folder.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "launcher/job/engine.h"
#include "launcher/remote/node.h"

namespace blockmap::launcher {

struct Rendezvous {
  EngineTask task;
  std::filesystem::path folder;
  std::string interface;  // Empty: any.
  std::chrono::milliseconds timeout;
};

// For rank 0, once the folder is there. Gives a node for each rank, without its share.
absl::StatusOr<Cluster> GatherTasks(const Rendezvous& rendezvous);

// For the others: serves as an agent, and returns the job's exit status.
absl::StatusOr<int> ServeRankZero(const Rendezvous& rendezvous);

}  // namespace blockmap::launcher
