// Keeps ports of this machine for pservers that have yet to start.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "transpiler/base/files.h"

namespace blockmap::launcher {

struct HostAndPort {
  std::string host;  // Without the brackets of an IPv6 address.
  std::string port;
};

// For an endpoint that ParseEndpoints has accepted.
HostAndPort SplitEndpoint(absl::string_view endpoint);

// The sockets are bound with SO_REUSEADDR and do not listen. While they live, the kernel gives
// their ports to no one who asks for a free one, yet a pserver can bind and listen on them.
struct ReservedPorts {
  std::vector<std::string> endpoints;
  std::vector<FileDescriptor> sockets;
};

absl::StatusOr<ReservedPorts> ReserveFreePorts(int count);

// Refuses an endpoint that is in use, or is not of this machine.
absl::StatusOr<ReservedPorts> ReserveEndpoints(const std::vector<std::string>& endpoints);

}  // namespace blockmap::launcher
