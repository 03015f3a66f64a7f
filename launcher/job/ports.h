// Keeps ports of this machine for pservers that have yet to start.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/files.h"
#include "launcher/job/addresses.h"

namespace blockmap::launcher {

// The sockets are bound with SO_REUSEADDR and do not listen. While they live, the kernel gives
// their ports to no one who asks for a free one, yet a pserver can bind and listen on them.
struct ReservedPorts {
  std::vector<std::string> endpoints;
  std::vector<FileDescriptor> sockets;

  void Add(ReservedPorts more);
};

absl::StatusOr<ReservedPorts> ReserveFreePorts(int count, const std::string& address = kLoopback);

// Refuses an endpoint that is in use, or is not of this machine.
absl::StatusOr<ReservedPorts> ReserveEndpoints(const std::vector<std::string>& endpoints);

}  // namespace blockmap::launcher
