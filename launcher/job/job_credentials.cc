#include "launcher/job/job_credentials.h"

#include <unistd.h>

#include "base/status.h"
#include "runtime/transport/credentials.h"

namespace blockmap::launcher {

std::filesystem::path CredentialsOfRun(const std::filesystem::path& run) {
  return run / ".credentials.pem";
}

absl::StatusOr<JobCredentials> JobCredentials::Provide(const std::filesystem::path& run,
                                                       JobOptions& job) {
  const std::filesystem::path path = CredentialsOfRun(run);
  unlink(path.c_str());  // A killed job's.
  if (job.insecure || !transport::CredentialsPath(job).empty()) return JobCredentials({});
  RETURN_IF_ERROR(transport::CreateCredentials(path));
  job.credentials = path;
  return JobCredentials(path);
}

JobCredentials::~JobCredentials() {
  if (!path_.empty()) unlink(path_.c_str());
}

}  // namespace blockmap::launcher
