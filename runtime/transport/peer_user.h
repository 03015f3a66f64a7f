// Asks the kernel which user is at the other end of a TCP connection on loopback, as SO_PEERCRED
// does for a Unix socket. It keeps other users out of a job that has no credentials.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace blockmap::transport {

enum class PeerUser {
  kOwn,
  kOther,
  kUnknown,  // The other end is closed, or is not in this network namespace.
};

// Looks at every connection that this process has with `peer`, a numeric "HOST:PORT". The answer
// is kOther if another user holds the other end of any of them.
absl::StatusOr<PeerUser> FindPeerUser(const std::string& peer);

}  // namespace blockmap::transport
