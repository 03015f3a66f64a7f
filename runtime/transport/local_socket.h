// Between processes of one host and user: a Unix socket, which opens with each side's memory. Its
// name is in no file system, and only this network namespace has it.
#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/transport/event_loop.h"

namespace blockmap::transport {

struct LocalListener {
  FileDescriptor socket;
  std::string name;
};
absl::StatusOr<LocalListener> ListenLocally();

// Absent if the process that gave `name` is on another host, or is another user's.
std::optional<FileDescriptor> ConnectLocally(const std::string& name);

struct LocalPeer {
  pid_t process = 0;
  std::optional<FileDescriptor> memory;
};

// For a new socket at either end. The stream is null if the peer is another user's, or if its
// memory did not arrive.
void ExchangeMemory(EventLoop& loop, FileDescriptor socket, int own_memory,
                    std::function<void(std::unique_ptr<Stream> stream, LocalPeer peer)> then);

}  // namespace blockmap::transport
