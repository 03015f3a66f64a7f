// A batch script that runs `blockmap launch` under srun.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/launch/job.h"
#include "launcher/manifests/resources.h"

namespace blockmap::launcher {

struct BatchOptions {
  std::optional<std::chrono::seconds> time;
  std::chrono::seconds save_before;
  // The flags that each task gives `launch`, each with its value if it has one.
  std::vector<std::vector<std::string>> flags;
};

// Reads "8h", "90m" or Slurm's "[DAYS-]HH:MM:SS". Its shorter forms are too easily misread.
absl::StatusOr<std::chrono::seconds> ParseTimeLimit(const std::string& text);

absl::Status WriteBatchScript(const LaunchJob& job, const ClusterRequest& request,
                              const BatchOptions& options, const std::filesystem::path& path);

}  // namespace blockmap::launcher
