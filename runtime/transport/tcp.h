// What both ends of a TCP connection need.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "base/files.h"

namespace blockmap::transport {

struct HostAndPort {
  std::string host;  // Without an IPv6 address's brackets.
  std::string port;
};
// For an endpoint that ParseEndpoints has accepted.
HostAndPort SplitEndpoint(absl::string_view endpoint);

// It does not block, and sends without delay, as do the sockets that it accepts.
FileDescriptor NewTcpSocket(int family);

// "10.0.0.2:41234".
std::string PeerAddress(int socket);
std::string OwnAddress(int socket);

// Whether all of its host's addresses are. It may wait for a name server.
bool IsLoopback(const std::string& endpoint);

}  // namespace blockmap::transport
