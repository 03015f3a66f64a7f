#include "launcher/job/ports.h"

#include <netdb.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>

#include "base/open_files.h"
#include "base/status.h"

namespace blockmap::launcher {
namespace {

// For the look-up and the sockets, and for what the launcher opens before it starts a process.
constexpr int kSpareFiles = 8;

// Returns 0, or an errno value.
int Bind(const sockaddr* address, socklen_t size, std::vector<FileDescriptor>& sockets) {
  FileDescriptor bound(socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  if (bound.get() < 0 || setsockopt(bound.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(bound.get(), address, size) != 0) {
    return errno;
  }
  sockets.push_back(std::move(bound));
  return 0;
}

absl::Status Reserve(const std::string& endpoint, std::vector<FileDescriptor>& sockets) {
  RETURN_IF_ERROR(InContext("cannot keep a port for a pserver", CheckCanOpenFiles(kSpareFiles)));
  ASSIGN_OR_RETURN(const Addresses addresses, LookUp(endpoint));
  const size_t before = sockets.size();
  int error = 0;
  for (const addrinfo* address = addresses.get(); address != nullptr && error != EADDRINUSE;
       address = address->ai_next) {
    error = Bind(address->ai_addr, address->ai_addrlen, sockets);
  }
  // A name may also have an address of a family that this machine lacks.
  if (error != EADDRINUSE && sockets.size() > before) return absl::OkStatus();
  return BadInput("cannot listen on ", endpoint, ": ", std::generic_category().message(error),
                  "; give free ports of this machine, or a count of pservers to have them chosen");
}

}  // namespace

void ReservedPorts::Add(ReservedPorts more) {
  endpoints.insert(endpoints.end(), more.endpoints.begin(), more.endpoints.end());
  for (FileDescriptor& socket : more.sockets) sockets.push_back(std::move(socket));
}

absl::StatusOr<ReservedPorts> ReserveFreePorts(int count, const std::string& address) {
  ReservedPorts reserved;
  for (int j = 0; j < count; ++j) {
    RETURN_IF_ERROR(Reserve(JoinEndpoint({address, "0"}), reserved.sockets));
    reserved.endpoints.push_back(JoinEndpoint(OwnEndOf(reserved.sockets.back().get())));
  }
  return reserved;
}

absl::StatusOr<ReservedPorts> ReserveEndpoints(const std::vector<std::string>& endpoints) {
  ReservedPorts reserved = {.endpoints = endpoints};
  for (const std::string& endpoint : endpoints)
    RETURN_IF_ERROR(Reserve(endpoint, reserved.sockets));
  return reserved;
}

}  // namespace blockmap::launcher
