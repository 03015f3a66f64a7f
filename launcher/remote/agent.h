// Runs a job's processes on this machine for a supervisor elsewhere.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "launcher/remote/channel.h"

namespace blockmap::launcher {

inline constexpr int kAgentVersion = 5;

struct AgentOptions {
  int rank = 0;
  std::string address;  // Of this end of the connection.
  std::string supervisor_address;
  // Slurm and MPI signal every task, and what follows is for the supervisor to decide.
  bool ignores_signals = false;
};

// Returns the job's exit status, or fails if the connection closes. Either way nothing is left.
absl::StatusOr<int> RunAgent(Channel& channel, const AgentOptions& options);

// On standard input and output, as ssh starts it.
absl::StatusOr<int> RunSshAgent();

// Lets a job's commands name `blockmap` wherever that is installed.
void AddOwnFolderToPath();

}  // namespace blockmap::launcher
