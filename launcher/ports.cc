#include "launcher/ports.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>

#include <cerrno>
#include <memory>
#include <system_error>

#include "absl/strings/strip.h"
#include "transpiler/base/status.h"

namespace blockmap::launcher {
namespace {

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
  const HostAndPort parts = SplitEndpoint(endpoint);
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(parts.host.c_str(), parts.port.c_str(), &hints, &found)) {
    return BadInput("cannot look up the host of ", endpoint, ": ", gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(found, freeaddrinfo);
  const size_t before = sockets.size();
  int error = 0;
  for (const addrinfo* address = found; address != nullptr && error != EADDRINUSE;
       address = address->ai_next) {
    error = Bind(address->ai_addr, address->ai_addrlen, sockets);
  }
  // A name may also have an address of a family that this machine lacks.
  if (error != EADDRINUSE && sockets.size() > before) return absl::OkStatus();
  return BadInput("cannot listen on ", endpoint, ": ", std::generic_category().message(error),
                  "; give free ports of this machine, or a count of pservers to have them chosen");
}

}  // namespace

HostAndPort SplitEndpoint(absl::string_view endpoint) {
  const size_t colon = endpoint.rfind(':');
  return {std::string(absl::StripSuffix(absl::StripPrefix(endpoint.substr(0, colon), "["), "]")),
          std::string(endpoint.substr(colon + 1))};
}

absl::StatusOr<ReservedPorts> ReserveFreePorts(int count) {
  ReservedPorts reserved;
  for (int j = 0; j < count; ++j) {
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    int error = Bind(generic, size, reserved.sockets);
    if (error == 0 && getsockname(reserved.sockets.back().get(), generic, &size) != 0) {
      error = errno;
    }
    if (error != 0) {
      return absl::UnavailableError("cannot get a free port on 127.0.0.1: " +
                                    std::generic_category().message(error));
    }
    reserved.endpoints.push_back(absl::StrCat("127.0.0.1:", ntohs(address.sin_port)));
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
