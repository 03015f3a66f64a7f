// Gives a running job other pservers: what `blockmap resize` runs.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/client.h"

namespace blockmap::launcher {

struct Resizing {
  std::vector<std::string> contacts;  // Some or all of the job's pservers.
  std::filesystem::path folder;       // The job's, if it has one. A launcher may be running there.
  std::string pservers;               // A count, or the whole new list of endpoints.
  JobOptions job;                     // For the credentials.
  // Of each wait for the job, its launcher or a new pserver. Copying may take any time.
  std::chrono::milliseconds timeout;
};

// Returns once the new layout is in force, with some lines on what has moved. After a failure the
// job goes on as it was.
absl::StatusOr<std::string> Resize(const Resizing& resizing);

}  // namespace blockmap::launcher
