// Asks the kernel which user is at the other end of a TCP connection on loopback, as SO_PEERCRED
// does for a Unix socket. It keeps other users out of a job that has no credentials.
#pragma once

#include "absl/status/statusor.h"

namespace blockmap::transport {

enum class PeerUser {
  kOwn,
  kOther,
  kUnknown,  // The other end is closed, or is not in this network namespace.
};

absl::StatusOr<PeerUser> FindPeerUser(int socket);
bool IsPeerOnLoopback(int socket);

}  // namespace blockmap::transport
