#include "runtime/transport/tcp.h"

#include <netinet/tcp.h>
#include <sys/socket.h>

#include <asio/ip/tcp.hpp>
#include <sstream>

#include "absl/strings/strip.h"

namespace blockmap::transport {

HostAndPort SplitEndpoint(absl::string_view endpoint) {
  const size_t colon = endpoint.rfind(':');
  const absl::string_view host = endpoint.substr(0, colon);
  return {std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]")),
          std::string(endpoint.substr(colon + 1))};
}

FileDescriptor NewTcpSocket(int family) {
  FileDescriptor made(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int on = 1;
  if (made.get() >= 0) setsockopt(made.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return made;
}

std::string PeerAddress(int socket) {
  asio::ip::tcp::endpoint address;
  auto size = static_cast<socklen_t>(address.capacity());
  if (getpeername(socket, address.data(), &size) != 0) return "a peer that has hung up";
  return (std::ostringstream() << address).str();
}

}  // namespace blockmap::transport
