// Starts an agent on each host of a host file.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/remote/host_file.h"
#include "launcher/remote/node.h"

namespace blockmap::launcher {

class SshHosts {
 public:
  struct Options {
    std::string command = "ssh";  // Shell text.
    std::chrono::milliseconds connect_timeout;
    std::chrono::milliseconds failure_timeout;
  };

  static absl::StatusOr<SshHosts> Read(const std::filesystem::path& host_file, int pservers,
                                       int trainers, Options options);

  // Those that have processes to run, with no agents.
  const Cluster& nodes() const { return nodes_; }
  // Returns `cluster`, which has those nodes, with a new agent on each that still has a share.
  // A patient call keeps trying hosts that are down, for the connect timeout.
  absl::StatusOr<Cluster> Connect(Cluster cluster, bool is_patient) const;

 private:
  absl::StatusOr<std::shared_ptr<RemoteHost>> Call(const HostEntry& host) const;

  Options options_;
  std::vector<HostEntry> entries_;  // One for each node.
  Cluster nodes_;
};

}  // namespace blockmap::launcher
