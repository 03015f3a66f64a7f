// The called end of a TCP connection, until it is known to be from one of ours.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/transport/access.h"
#include "runtime/transport/event_loop.h"
#include "runtime/transport/job_sequence.h"
#include "runtime/transport/lobby.h"
#include "runtime/transport/opening.h"

namespace blockmap::transport {

// A listening socket for each address of "HOST:PORT".
absl::StatusOr<std::vector<FileDescriptor>> ListenOnTcp(const std::string& endpoint);

struct Reception {
  Access access;
  Service service = Service::kJob;
  std::string local_name;  // Callers are told it.
  std::function<void(std::unique_ptr<Stream> stream)> on_accepted;
  Lobby lobby;
  JobSequence* jobs = nullptr;  // Null for a process that serves one job only.
};

// Also answers `GET /healthz`, which needs no credentials. `reception` must outlive the loop.
void ReceiveCaller(EventLoop& loop, FileDescriptor socket, Reception& reception);

}  // namespace blockmap::transport
