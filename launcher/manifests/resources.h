// What each process of a role asks a cluster for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "launcher/launch/job.h"
#include "launcher/launch/params.h"

namespace blockmap::launcher {

struct Resources {
  std::optional<int> cpus;
  std::optional<int64_t> memory_mib;
  int gpus = 0;
  Params slurm;  // Such as --partition. The values are plain words.
};

struct ClusterRequest {
  std::string name;
  Resources pserver;
  Resources trainer;
  bool is_pserver_memory_given = false;
};

// From --name, --pserver-resources and --trainer-resources. The plan fills in a pserver's memory.
absl::StatusOr<ClusterRequest> ParseClusterRequest(const LaunchJob& job, const std::string& name,
                                                   const std::string& pserver,
                                                   const std::string& trainer);

}  // namespace blockmap::launcher
