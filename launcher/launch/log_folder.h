// The files that a launcher keeps in --log-dir, besides the logs.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/job/folder_lock.h"
#include "launcher/job/job_credentials.h"
#include "launcher/launch/job.h"
#include "launcher/launch/job_record.h"
#include "launcher/launch/role_command.h"
#include "launcher/remote/node.h"
#include "plan/plan_lock.h"

namespace blockmap::launcher {

// The paths are absolute, since a command may change its folder. `first` is the launcher's first
// share, by which launchers with --only keep their files apart.
JobFiles FilesOfLaunch(const LaunchJob& job, const Share& first);

class LogFolder {
 public:
  // Keeps other jobs out of it for as long as it lives, and changes none of its files.
  static absl::StatusOr<LogFolder> Claim(const LaunchJob& job, const Share& first);

  const JobFiles& files() const { return files_; }

  // Writes the bound plan, the credentials and job.json. From then on nothing can replace that
  // plan, or the one that it was copied from.
  absl::Status Begin(LaunchJob& job, const std::vector<std::string>& endpoints);
  // Keeps job.json up to date with a running job's pservers.
  absl::Status Follow(const std::vector<std::string>& endpoints);
  // A job that was refused before it began leaves the record of the job before it.
  absl::Status End(const JobEnd& end);

 private:
  explicit LogFolder(FolderLock lock) : lock_(std::move(lock)) {}

  FolderLock lock_;
  std::vector<PlanLock> plan_locks_;
  std::optional<JobCredentials> credentials_;
  JobFiles files_;
  std::optional<JobRecord> record_;  // Absent if it is another launcher's to write.
  bool has_begun_ = false;
};

}  // namespace blockmap::launcher
