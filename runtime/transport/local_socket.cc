#include "runtime/transport/local_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "absl/strings/str_format.h"
#include "runtime/job/token.h"

namespace blockmap::transport {
namespace {

// The kernel grants no more than net.core.wmem_max.
constexpr int kWantedSendBufferBytes = 4 << 20;

FileDescriptor NewLocalSocket() {
  return FileDescriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

// `call` is bind or connect.
bool AtName(decltype(connect) call, const FileDescriptor& socket, const std::string& name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  const size_t length =
      ("blockmap-" + name).copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
}

// The process at the other end, if it is this user's.
std::optional<pid_t> OwnProcessAt(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer.uid == geteuid() ? std::optional(peer.pid) : std::nullopt;
}

// One byte, with a descriptor attached.
struct MemoryMessage {
  MemoryMessage() = default;
  MemoryMessage(const MemoryMessage&) = delete;

  char byte = 0;
  iovec piece = {&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message = {.msg_iov = &piece,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = CMSG_LEN(sizeof(int))};
};

class LocalHandshake final : public Handshake {
 public:
  LocalHandshake(FileDescriptor socket, int own_memory,
                 std::function<void(std::unique_ptr<Stream>, LocalPeer)> then)
      : Handshake(std::move(socket)), own_memory_(own_memory), then_(std::move(then)) {}

  Need Continue() override {
    if (!std::exchange(has_begun_, true) && !SendMemory()) return Need::kNothing;
    MemoryMessage received;
    const ssize_t bytes = recvmsg(socket(), &received.message, MSG_CMSG_CLOEXEC);
    if (bytes <= 0) return bytes < 0 && errno == EAGAIN ? Need::kBytes : Need::kNothing;
    // The kernel drops a descriptor for which the receiver has no room.
    const cmsghdr* header = CMSG_FIRSTHDR(&received.message);
    if (header != nullptr && header->cmsg_type == SCM_RIGHTS &&
        header->cmsg_len == CMSG_LEN(sizeof(int))) {
      int descriptor = -1;
      std::memcpy(&descriptor, CMSG_DATA(header), sizeof(int));
      peer_.memory.emplace(descriptor);
    }
    return Need::kNothing;
  }

  void End() override {
    std::unique_ptr<Stream> stream = peer_.memory ? std::move(stream_) : nullptr;
    then_(std::move(stream), std::move(peer_));
  }

 private:
  bool SendMemory() {
    const std::optional<pid_t> process = OwnProcessAt(socket());
    if (!process) return false;
    peer_.process = *process;
    setsockopt(socket(), SOL_SOCKET, SO_SNDBUF, &kWantedSendBufferBytes, sizeof(int));
    MemoryMessage sent;
    cmsghdr* header = CMSG_FIRSTHDR(&sent.message);
    *header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(header), &own_memory_, sizeof(int));
    return sendmsg(socket(), &sent.message, MSG_NOSIGNAL) == 1;
  }

  const int own_memory_;
  const std::function<void(std::unique_ptr<Stream>, LocalPeer)> then_;
  bool has_begun_ = false;
  LocalPeer peer_;
};

}  // namespace

absl::StatusOr<LocalListener> ListenLocally() {
  LocalListener listener = {NewLocalSocket(),
                            absl::StrFormat("%016x%016x", RandomToken(), RandomToken())};
  if (AtName(bind, listener.socket, listener.name) &&
      listen(listener.socket.get(), SOMAXCONN) == 0) {
    return listener;
  }
  return absl::ResourceExhaustedError("cannot listen for processes of this host: " +
                                      std::generic_category().message(errno));
}

std::optional<FileDescriptor> ConnectLocally(const std::string& name) {
  FileDescriptor socket = NewLocalSocket();
  if (!AtName(connect, socket, name) || !OwnProcessAt(socket.get())) return std::nullopt;
  return socket;
}

void ExchangeMemory(EventLoop& loop, FileDescriptor socket, int own_memory,
                    std::function<void(std::unique_ptr<Stream>, LocalPeer)> then) {
  RunHandshake(loop,
               std::make_unique<LocalHandshake>(std::move(socket), own_memory, std::move(then)),
               kHandshakeTimeout);
}

}  // namespace blockmap::transport
