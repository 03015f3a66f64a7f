#include "runtime/transport/peer_user.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <optional>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/open_files.h"
#include "base/status.h"

namespace blockmap::transport {
namespace {

// The same in every network namespace.
constexpr uint32_t kLoopbackInterface = 1;

// An IPv4 address is mapped into IPv6, since a socket of either family may have it.
struct Address {
  in6_addr host{};
  in_port_t port = 0;
};

std::optional<Address> AddressOf(const sockaddr& address) {
  if (address.sa_family == AF_INET6) {
    const auto& six = reinterpret_cast<const sockaddr_in6&>(address);
    return Address{six.sin6_addr, six.sin6_port};
  }
  if (address.sa_family != AF_INET) return std::nullopt;
  const auto& four = reinterpret_cast<const sockaddr_in&>(address);
  Address mapped = {.port = four.sin_port};
  mapped.host.s6_addr32[2] = htonl(0xffff);
  mapped.host.s6_addr32[3] = four.sin_addr.s_addr;
  return mapped;
}

// `ask` is getsockname or getpeername.
std::optional<Address> EndOf(int socket, decltype(getsockname) ask) {
  sockaddr_storage address{};
  socklen_t size = sizeof(address);
  if (ask(socket, reinterpret_cast<sockaddr*>(&address), &size) != 0) return std::nullopt;
  return AddressOf(reinterpret_cast<const sockaddr&>(address));
}

absl::Status CannotAsk(int error) {
  if (error == EMFILE || error == ENFILE) {
    return absl::ResourceExhaustedError(std::generic_category().message(error));
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "the kernel does not tell which user is at the other end (",
      std::generic_category().message(error),
      "); make a file with `blockmap credentials` and give it to every process as --credentials"));
}

// The user of the socket whose own address is `remote`, and which is connected to `local`.
absl::StatusOr<PeerUser> AskKernel(const Address& local, const Address& remote) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request = {{.nlmsg_len = sizeof(request),
                .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                .nlmsg_flags = NLM_F_REQUEST},
               {.sdiag_family = AF_INET6,
                .sdiag_protocol = IPPROTO_TCP,
                .id = {.idiag_sport = remote.port,
                       .idiag_dport = local.port,
                       .idiag_if = kLoopbackInterface,
                       .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  inet_diag_sockid& id = request.body.id;
  // A kernel without IPv6 takes no mapped address.
  const bool is_four = IN6_IS_ADDR_V4MAPPED(&remote.host);
  if (is_four) request.body.sdiag_family = AF_INET;
  const size_t first = is_four ? sizeof(in6_addr) - sizeof(in_addr) : 0;
  std::memcpy(id.idiag_src, &remote.host.s6_addr[first], sizeof(in6_addr) - first);
  std::memcpy(id.idiag_dst, &local.host.s6_addr[first], sizeof(in6_addr) - first);

  struct {
    nlmsghdr header;
    union {
      nlmsgerr failure;
      inet_diag_msg socket;
    };
  } reply{};
  const FileDescriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (kernel.get() < 0 || send(kernel.get(), &request, sizeof(request), 0) < 0 ||
      recv(kernel.get(), &reply, sizeof(reply), MSG_DONTWAIT) < 0) {
    return CannotAsk(errno);
  }
  if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    if (reply.failure.error == -ENOENT) return PeerUser::kUnknown;
    return CannotAsk(-reply.failure.error);
  }
  // For want of the connection the kernel answers with a listener at that address. A socket that no
  // process holds any more has no inode, and is shown as root's.
  if (reply.socket.idiag_state == TCP_LISTEN || reply.socket.idiag_inode == 0) {
    return PeerUser::kUnknown;
  }
  return reply.socket.idiag_uid == geteuid() ? PeerUser::kOwn : PeerUser::kOther;
}

}  // namespace

absl::StatusOr<PeerUser> FindPeerUser(int socket) {
  const std::optional<Address> local = EndOf(socket, getsockname);
  const std::optional<Address> remote = EndOf(socket, getpeername);
  if (!local || !remote) return PeerUser::kUnknown;
  RETURN_IF_ERROR(CheckCanOpenFiles(1));
  return AskKernel(*local, *remote);
}

bool IsPeerOnLoopback(int socket) {
  const std::optional<Address> remote = EndOf(socket, getpeername);
  if (!remote) return true;  // It has been closed, and FindPeerUser then vouches for no one.
  const in6_addr& host = remote->host;
  return IN6_IS_ADDR_V4MAPPED(&host) ? host.s6_addr[12] == IN_LOOPBACKNET
                                     : IN6_IS_ADDR_LOOPBACK(&host);
}

}  // namespace blockmap::transport
