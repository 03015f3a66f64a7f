#pragma once

#include <filesystem>
#include <utility>

#include "absl/status/statusor.h"
#include "blockmap/client.h"

namespace blockmap::launcher {

// Where a run's folder has those of a job that is running.
std::filesystem::path CredentialsOfRun(const std::filesystem::path& run);

// Credentials made for one job, which keep the machine's other users out of it. The file goes when
// this does.
class JobCredentials {
 public:
  // Makes none if `job` has its own, or is insecure. Else it is given the new ones.
  static absl::StatusOr<JobCredentials> Provide(const std::filesystem::path& run, JobOptions& job);
  JobCredentials(JobCredentials&& other) noexcept : path_(std::exchange(other.path_, {})) {}
  ~JobCredentials();

 private:
  explicit JobCredentials(std::filesystem::path path) : path_(std::move(path)) {}

  std::filesystem::path path_;
};

}  // namespace blockmap::launcher
