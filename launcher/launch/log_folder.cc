#include "launcher/launch/log_folder.h"

#include "runtime/checkpoint/job_lock.h"
#include "runtime/tensors/file_system.h"
#include "runtime/transport/credentials.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"
#include "transpiler/plan/bind.h"
#include "transpiler/plan/folder.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;

// Empty for the launcher that speaks for the job.
std::string SuffixOf(const LaunchJob& job, const Share& first) {
  if (job.options.only.empty()) return "";
  if (first.pservers.empty()) return absl::StrCat(".trainer_", first.trainers[0]);
  return first.pservers[0] == 0 ? "" : absl::StrCat(".pserver_", first.pservers[0]);
}

}  // namespace

JobFiles FilesOfLaunch(const LaunchJob& job, const Share& first) {
  JobFiles files = {.log_dir = fs::absolute(job.options.log_dir)};
  if (job.plan) files.plan = files.log_dir / ("bound_plan" + SuffixOf(job, first));
  const JobOptions& given = job.options.pserver.job;
  if (const fs::path own = transport::CredentialsPath(given); !own.empty()) {
    files.credentials = fs::absolute(own);
  } else if (!given.insecure) {
    files.credentials = CredentialsOfRun(files.log_dir);
  }
  return files;
}

absl::StatusOr<LogFolder> LogFolder::Claim(const LaunchJob& job, const Share& first) {
  const fs::path& path = job.options.log_dir;
  const std::string suffix = SuffixOf(job, first);
  RETURN_IF_ERROR(FileSystem::Real().CreateFolder(path));
  const absl::Status taken = BadInput("another job has its logs in ", Quote(path.string()),
                                      "; wait for it, or give another --log-dir");
  ASSIGN_OR_RETURN(FileDescriptor lock, LockForJob(path / (".blockmap-lock" + suffix), taken));
  if (std::error_code absent; suffix.empty() && fs::exists(JobRecordPath(path), absent)) {
    if (const absl::Status foreign = ReadJobRecord(JobRecordPath(path)).status(); !foreign.ok()) {
      return BadInput(foreign.message(), "; move it, or give another --log-dir");
    }
    fs::remove(JobRecordPath(path), absent);
  }
  JobOptions options = job.options.pserver.job;
  ASSIGN_OR_RETURN(JobCredentials credentials, JobCredentials::Provide(path, options));
  LogFolder folder(std::move(lock), std::move(credentials));
  folder.files_ = FilesOfLaunch(job, first);
  if (suffix.empty()) folder.record_ = {.trainers = job.trainers};
  return folder;
}

absl::Status LogFolder::Begin(LaunchJob& job, const std::vector<std::string>& endpoints) {
  if (job.plan) {
    RETURN_IF_ERROR(BindPlan(*job.plan, endpoints, job.trainers));
    RETURN_IF_ERROR(WritePlan(*job.plan, files_.plan));
  }
  if (!record_) return absl::OkStatus();
  record_->pservers = endpoints;
  return WriteJobRecord(*record_, JobRecordPath(files_.log_dir));
}

absl::Status LogFolder::End(const JobEnd& end) {
  if (!record_) return absl::OkStatus();
  record_->end = end;
  return WriteJobRecord(*record_, JobRecordPath(files_.log_dir));
}

}  // namespace blockmap::launcher
