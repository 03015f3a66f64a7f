// Manifests whose pods run a job's commands directly.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "launcher/launch/job.h"
#include "launcher/manifests/resources.h"

namespace blockmap::launcher {

struct KubernetesOptions {
  std::string image;
  std::vector<std::string> volumes;  // "CLAIM:/PATH"
  bool allows_root = false;
};

absl::Status WriteManifests(const LaunchJob& job, const ClusterRequest& request,
                            const KubernetesOptions& options, const std::filesystem::path& folder);

}  // namespace blockmap::launcher
