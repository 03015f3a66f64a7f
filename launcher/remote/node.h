// The places where a job's processes run.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "launcher/remote/remote_host.h"

namespace blockmap::launcher {

// Indexes over the whole job, ascending.
struct Share {
  std::vector<int> pservers;
  std::vector<int> trainers;

  bool empty() const { return pservers.empty() && trainers.empty(); }
  bool operator==(const Share&) const = default;
};

struct Node {
  std::string name;  // For messages. Empty for this machine.
  Share share;
  std::shared_ptr<RemoteHost> remote;  // Null for this machine.
  std::string address;                 // If the user gave one.
  std::filesystem::path folder;        // To work in, if not where the agent is.
  bool shares_files = true;            // It sees the log folder under the same path.

  bool is_lost() const { return remote != nullptr && !remote->loss().empty(); }
  // A resize has taken its last process, so the job does not miss it.
  bool has_left() const { return share.empty() && is_lost(); }
};

using Cluster = std::vector<Node>;

// The first that has a pserver, passing over lost ones if it can. Null if there is none.
const Node* FirstPserversNode(const Cluster& cluster);

// Tells every agent that the job is over, and gives them a moment to clean up.
void DismissAgents(const Cluster& cluster, int exit_status);

}  // namespace blockmap::launcher
