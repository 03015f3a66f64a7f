#include "runtime/transport/tcp.h"

#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <sstream>

#include "absl/strings/strip.h"
#include "runtime/transport/resolver.h"

namespace blockmap::transport {
namespace {

std::string AddressText(int socket, decltype(getsockname) ask) {
  TcpAddress address;
  auto size = static_cast<socklen_t>(address.capacity());
  if (ask(socket, address.data(), &size) != 0) return "a peer that has hung up";
  return (std::ostringstream() << address).str();
}

}  // namespace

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

std::string PeerAddress(int socket) { return AddressText(socket, getpeername); }

std::string OwnAddress(int socket) { return AddressText(socket, getsockname); }

bool IsLoopback(const std::string& endpoint) {
  const Resolution addresses = Resolve(endpoint);
  return addresses.ok() && std::ranges::all_of(*addresses, [](const TcpAddress& each) {
           return each.address().is_loopback();
         });
}

}  // namespace blockmap::transport
