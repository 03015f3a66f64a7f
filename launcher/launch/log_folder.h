// The files that a launcher keeps in --log-dir, besides the logs.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/job_credentials.h"
#include "launcher/launch/job.h"
#include "launcher/launch/job_record.h"
#include "launcher/launch/role_command.h"
#include "launcher/remote/team.h"

namespace blockmap::launcher {

// The paths are absolute, since a command may change its folder. `first` is the launcher's first
// share, by which launchers with --only keep their files apart.
JobFiles FilesOfLaunch(const LaunchJob& job, const Share& first);

class LogFolder {
 public:
  // Keeps other jobs out of it, and has the job's credentials, for as long as it lives.
  static absl::StatusOr<LogFolder> Claim(const LaunchJob& job, const Share& first);

  const JobFiles& files() const { return files_; }

  // Writes the bound plan and job.json.
  absl::Status Begin(LaunchJob& job, const std::vector<std::string>& endpoints);
  absl::Status End(const JobEnd& end);

 private:
  LogFolder(FileDescriptor lock, JobCredentials credentials)
      : lock_(std::move(lock)), credentials_(std::move(credentials)) {}

  FileDescriptor lock_;
  JobCredentials credentials_;
  JobFiles files_;
  std::optional<JobRecord> record_;  // Absent if it is another launcher's to write.
};

}  // namespace blockmap::launcher
