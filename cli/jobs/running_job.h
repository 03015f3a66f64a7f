// The JOB of `status` and `resize`: a folder, or endpoints.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/client.h"
#include "cli/command.h"

namespace blockmap::cli {

// The message with which Endpoints fails for a launched job that has ended well.
inline constexpr const char* kJobHasSucceeded = "the job is over, and has succeeded";

// A job that restarts or is resized may have other ports and credentials, so each call looks anew.
struct RunningJob {
  std::string job;
  std::string credentials;

  void Declare(Flags& flags);
  // Empty if the job is given by its endpoints.
  std::filesystem::path Folder() const;
  absl::StatusOr<std::vector<std::string>> Endpoints() const;
  JobOptions Options() const;
};

}  // namespace blockmap::cli
