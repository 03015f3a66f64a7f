#include "launcher/local/local_job.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "launcher/job/commands.h"
#include "plan/endpoints.h"
#include "runtime/memory/cgroup.h"
#include "runtime/metrics/trace_file.h"

namespace blockmap::launcher {

absl::StatusOr<ReservedPorts> ReservePservers(TranspileOptions& options) {
  ASSIGN_OR_RETURN(const std::vector<std::string> endpoints, ParseEndpoints(options.pservers));
  if (const int64_t count = std::ssize(endpoints) + options.trainers; count > kMaxLocalProcesses) {
    return BadInput("a job on one machine has at most ", kMaxLocalProcesses, " processes, not ",
                    count, "; ask for fewer pservers or trainers");
  }
  ASSIGN_OR_RETURN(ReservedPorts ports, absl::StrContains(options.pservers, ':')
                                            ? ReserveEndpoints(endpoints)
                                            : ReserveFreePorts(static_cast<int>(endpoints.size())));
  options.pservers = absl::StrJoin(ports.endpoints, ",");
  return ports;
}

absl::StatusOr<JobOptions> PrepareJob(JobOptions job, const RunFolder& run,
                                      const ReservedPorts& ports, const TranspileOptions& options) {
  job.plan = std::filesystem::absolute(run.path());
  job.pservers = ports.endpoints;
  job.trainers = options.trainers;
  if (!job.trace.empty()) RETURN_IF_ERROR(StartTraceFile(job.trace));
  return job;
}

absl::StatusOr<JobEnd> SuperviseJob(std::span<const Command> commands, const JobOptions& job,
                                    Supervision supervision) {
  const auto mend_trace = [&] {
    if (!job.trace.empty()) MendTraceFile(job.trace).IgnoreError();
  };
  supervision.before_restart = mend_trace;
  absl::StatusOr<JobEnd> end = Supervise(commands, supervision);
  mend_trace();
  return end;
}

Command PserverCommand(const std::filesystem::path& executable, PserverOptions pserver,
                       const RunFolder& run) {
  const int count = static_cast<int>(pserver.job.pservers.size());
  if (pserver.threads == 0) pserver.threads = std::max(1, UsableCores() / count);
  pserver.metrics = run.metrics(Role::kPserver, pserver.index);
  return {.name = absl::StrCat("pserver ", pserver.index),
          .arguments = PserverArguments(executable, pserver),
          .log = run.log(Role::kPserver, pserver.index),
          // It chooses the GPU, and an inherited one would be the same for all.
          .variables = {absl::StrCat("LOCAL_RANK=", pserver.index)},
          .pserver = pserver.index,
          .endpoint = pserver.job.pservers[pserver.index]};
}

std::vector<Command> PserverCommands(const std::filesystem::path& executable,
                                     PserverOptions pserver, const RunFolder& run) {
  std::vector<Command> commands;
  for (pserver.index = 0; pserver.index < std::ssize(pserver.job.pservers); ++pserver.index) {
    commands.push_back(PserverCommand(executable, pserver, run));
  }
  return commands;
}

}  // namespace blockmap::launcher
