// Where a launched job saves if it has no --checkpoints, and its result would otherwise be lost.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "launcher/launch/job.h"
#include "launcher/remote/node.h"

namespace blockmap::launcher {

// What would end with the pservers, as words for a message. Empty if there is nothing, or if the
// user has said where to save or not to.
std::string ResultAtRisk(const LaunchJob& job);

// If a result is at risk, gives the job a folder that no other job has, and creates nothing.
// Refuses a job whose pservers are started by several launchers, which could not agree on one.
absl::Status UseDefaultCheckpoints(LaunchJob& job, const Cluster& cluster);

}  // namespace blockmap::launcher
