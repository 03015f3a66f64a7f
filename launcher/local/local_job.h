// What every job on this machine needs, whatever its trainers are.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/temporary_folder.h"
#include "blockmap/transpile.h"
#include "launcher/job/ports.h"
#include "launcher/local/run_folder.h"
#include "launcher/supervise/supervisor.h"
#include "runtime/pserver/pserver.h"

namespace blockmap::launcher {

inline constexpr int kMaxLocalProcesses = 512;

struct LocalResult {
  JobEnd end;
  std::string summary;  // Empty unless the job succeeded.
};

// A count of pservers means free loopback ports. Leaves the endpoints in `options`.
absl::StatusOr<ReservedPorts> ReservePservers(TranspileOptions& options);

// Fills in the plan and who is in the job, and starts the trace anew.
absl::StatusOr<JobOptions> PrepareJob(JobOptions job, const RunFolder& run,
                                      const ReservedPorts& ports, const TranspileOptions& options);

// Supervise, and mends the trace after kills.
absl::StatusOr<JobEnd> SuperviseJob(std::span<const Command> commands, const JobOptions& job,
                                    Supervision supervision);

// Unless `pserver` says how many threads each has, they divide the cores among them.
Command PserverCommand(const std::filesystem::path& executable, PserverOptions pserver,
                       const RunFolder& run);
std::vector<Command> PserverCommands(const std::filesystem::path& executable,
                                     PserverOptions pserver, const RunFolder& run);

}  // namespace blockmap::launcher
