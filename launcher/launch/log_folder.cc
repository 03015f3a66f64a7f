#include "launcher/launch/log_folder.h"

#include "base/status.h"
#include "base/text.h"
#include "launcher/launch/replicas.h"
#include "plan/bind.h"
#include "plan/folder.h"
#include "runtime/transport/credentials.h"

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
  const absl::Status taken = BadInput("another job has its logs in ", Quote(path.string()),
                                      "; wait for it, or give another --log-dir");
  ASSIGN_OR_RETURN(FolderLock lock, FolderLock::Take(path / (kJobLockFile + suffix), taken));
  if (std::error_code absent; suffix.empty() && fs::exists(JobRecordPath(path), absent)) {
    if (const absl::Status foreign = ReadJobRecord(JobRecordPath(path)).status(); !foreign.ok()) {
      return BadInput(foreign.message(), "; move it, or give another --log-dir");
    }
  }
  LogFolder folder(std::move(lock));
  folder.files_ = FilesOfLaunch(job, first);
  if (suffix.empty()) folder.record_ = {.trainers = job.trainers};
  return folder;
}

absl::Status LogFolder::Begin(LaunchJob& job, const std::vector<std::string>& endpoints) {
  if (job.plan) {
    RETURN_IF_ERROR(BindPlan(*job.plan, endpoints, job.trainers));
    if (!job.command_names_plan()) RETURN_IF_ERROR(SeparateReplicas(*job.plan));
    plan_locks_.clear();  // After a host is lost, the job begins again with new addresses.
    ASSIGN_OR_RETURN(PlanLock bound, WritePlanForJob(*job.plan, files_.plan));
    plan_locks_.push_back(std::move(bound));
    // The user's command may name that one, and reads it again at each restart.
    plan_locks_.push_back(PlanLock::ForJob(job.options.plan));
  }
  if (!std::exchange(has_begun_, true)) {
    JobOptions options = job.options.pserver.job;
    ASSIGN_OR_RETURN(JobCredentials credentials, JobCredentials::Provide(files_.log_dir, options));
    credentials_.emplace(std::move(credentials));
  }
  return Follow(endpoints);
}

absl::Status LogFolder::Follow(const std::vector<std::string>& endpoints) {
  if (!record_ || record_->pservers == endpoints) return absl::OkStatus();
  record_->pservers = endpoints;
  return WriteJobRecord(*record_, JobRecordPath(files_.log_dir));
}

absl::Status LogFolder::End(const JobEnd& end) {
  if (!record_ || (!has_begun_ && end.exit_status == kBadInputStatus)) return absl::OkStatus();
  record_->end = end;
  return WriteJobRecord(*record_, JobRecordPath(files_.log_dir));
}

}  // namespace blockmap::launcher
