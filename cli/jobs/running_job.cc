#include "cli/jobs/running_job.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/exists.h"
#include "base/files.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/epoch_folder.h"
#include "launcher/job/job_credentials.h"
#include "launcher/launch/job_record.h"
#include "launcher/resize/mailbox.h"
#include "plan/endpoints.h"
#include "plan/map_json.h"

namespace blockmap::cli {
namespace {

absl::Status NoJobIn(const std::filesystem::path& folder) {
  const std::string fault = absl::StrCat(
      Quote(folder.string()), Exists(folder) ? " is not the folder of a job" : " does not exist");
  // That is where `launch` keeps its job unless it is told otherwise.
  if (const std::filesystem::path logs = folder / "log"; Exists(launcher::JobRecordPath(logs))) {
    return BadInput(fault, "; give ", Quote(logs.string()), ", the --log-dir of `launch`");
  }
  return BadInput(fault, "; give the --out of `train`, the --log-dir of `launch`, the plan of a ",
                  "job that was started by hand, or HOST:PORT of a pserver");
}

}  // namespace

void RunningJob::Declare(Flags& flags) {
  flags.Text("JOB", job,
             "The folder of a run, a plan or the logs of `launch`, or HOST:PORT,HOST:PORT,...",
             Flags::kRequired);
  flags.Text("--credentials", credentials,
             "The job's; else the run's own, else $BLOCKMAP_CREDENTIALS", Flags::kOptional);
}

std::filesystem::path RunningJob::Folder() const {
  return absl::StrContains(job, ':') && !Exists(job) ? "" : job;
}

absl::StatusOr<std::vector<std::string>> RunningJob::Endpoints() const {
  if (Folder() != job) return ParseEndpoints(job);
  if (const std::filesystem::path record = launcher::JobRecordPath(job); Exists(record)) {
    ASSIGN_OR_RETURN(const launcher::JobRecord launched, launcher::ReadJobRecord(record));
    if (!launched.end) return launched.pservers;
    return absl::UnavailableError(launched.end->exit_status == 0
                                      ? kJobHasSucceeded
                                      : "the job is over: " + launched.end->cause);
  }
  // Without `train`, the folder's epochs are those of a job that is over.
  if (const auto epochs = launcher::EpochFiles(job);
      !epochs.empty() && launcher::HasLauncher(job)) {
    const absl::StatusOr<BlockMap> map = ParseBlockMap(ReadFile(epochs.back()).value_or(""));
    if (map.ok()) return map->pservers;
  }
  const absl::StatusOr<BlockMap> map = ReadBlockMap(job);
  if (map.ok()) return map->pservers;
  return Exists(std::filesystem::path(job) / "block_map.json") ? map.status() : NoJobIn(job);
}

JobOptions RunningJob::Options() const {
  const std::filesystem::path own = launcher::CredentialsOfRun(job);
  return {.credentials = credentials.empty() && Exists(own) ? own.string() : credentials};
}

}  // namespace blockmap::cli
