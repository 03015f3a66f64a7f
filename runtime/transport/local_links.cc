#include "runtime/transport/local_links.h"

#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>

#include "absl/strings/str_format.h"
#include "base/open_files.h"
#include "base/status.h"

namespace blockmap::transport {
namespace {

// Longer payloads are read straight into their place.
constexpr size_t kBufferBytes = size_t{16} << 10;
constexpr size_t kMaxBytesInATurn = size_t{1} << 20;
constexpr size_t kMaxPieces = 64;
constexpr int kMaxCallersInATurn = 16;
// For what a trainer opens later, such as its weights.
constexpr int kSpareFiles = 4;
// The kernel grants no more than net.core.wmem_max.
constexpr int kWantedSendBufferBytes = 4 << 20;

absl::Status SystemError(absl::string_view what) {
  return absl::ResourceExhaustedError(absl::StrCat("cannot ", what, ": ", std::strerror(errno)));
}

FileDescriptor NewSocket() {
  return FileDescriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

// Calls bind or connect.
template <typename Call>
bool AtName(const Call& call, const FileDescriptor& socket, const std::string& name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  const size_t length =
      ("blockmap-" + name).copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
}

// The process at the other end, if it is this user's.
std::optional<pid_t> OwnProcessAt(const FileDescriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer.uid == geteuid() ? std::optional(peer.pid) : std::nullopt;
}

// One byte, with a descriptor attached.
struct Greeting {
  Greeting() = default;
  Greeting(const Greeting&) = delete;

  char byte = 0;
  iovec piece = {&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message = {.msg_iov = &piece,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

class LocalLinks::Link final : public HubLink {
 public:
  Link(LocalLinks& owner, FileDescriptor socket, pid_t process)
      : owner_(owner), socket_(std::move(socket)), process_(process) {
    setsockopt(socket_.get(), SOL_SOCKET, SO_SNDBUF, &kWantedSendBufferBytes, sizeof(int));
    Greeting greeting;
    cmsghdr* header = CMSG_FIRSTHDR(&greeting.message);
    *header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(header), &owner_.memory_, sizeof(int));
    if (sendmsg(socket_.get(), &greeting.message, MSG_NOSIGNAL) != 1)
      shutdown(socket_.get(), SHUT_RDWR);
  }

  std::string address() const override { return absl::StrCat("process ", process_); }
  int peer_memory() const override { return memory_ ? memory_->get() : -1; }
  void Close() override { End("its connection was closed"); }

  // What has arrived can still be read.
  void HangUpOn(pid_t process) const {
    if (process == process_) shutdown(socket_.get(), SHUT_RDWR);
  }

  void Flush() override {
    if (is_open() && !is_blocked_) Write();
  }

  void Serve(uint32_t events) {
    if ((events & EPOLLOUT) != 0) Write();
    if (events == EPOLLOUT) return;
    if (!memory_) return ReadGreeting();
    protocol::Machine& machine = owner_.hub_.machine();
    for (size_t total = 0; is_open() && total < kMaxBytesInATurn;) {
      const std::span<std::byte> payload = machine.AwaitedPayload(*this);
      const std::span<std::byte> room =
          payload.size() > kBufferBytes ? payload : std::span(owner_.received_);
      const ssize_t bytes = read(socket_.get(), room.data(), room.size());
      if (bytes == 0 || (bytes < 0 && errno != EAGAIN)) Close();
      if (bytes <= 0) break;
      machine.Received(*this, room.first(bytes));
      if (bytes < std::ssize(room)) break;
      total += bytes;
    }
    // An answer leaves before the next link is served.
    machine.Flush();
  }

 private:
  void End(std::string reason) {
    if (!is_open()) return;
    owner_.Watch(EPOLL_CTL_DEL, socket_.get(), 0);
    // A child that the process has forked may hold the descriptor too.
    shutdown(socket_.get(), SHUT_RDWR);
    owner_.hub_.Lose(*this, std::move(reason));
    owner_.links_.erase(socket_.get());
  }

  void ReadGreeting() {
    Greeting greeting;
    const ssize_t bytes = recvmsg(socket_.get(), &greeting.message, MSG_CMSG_CLOEXEC);
    if (bytes < 0 && errno == EAGAIN) return;
    if (bytes <= 0) return Close();
    const cmsghdr* header = CMSG_FIRSTHDR(&greeting.message);
    // The kernel drops a descriptor for which the receiver has no room.
    const bool has_memory = header != nullptr && header->cmsg_type == SCM_RIGHTS &&
                            header->cmsg_len == CMSG_LEN(sizeof(int));
    if (!has_memory || !owner_.listener_) owner_.CheckFiles();
    if (!has_memory) return End("its memory did not arrive");
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(header), sizeof(int));
    memory_.emplace(descriptor);
  }

  // A failure is left for the reading side to find, after what the peer said last.
  void Write() {
    bool is_blocked = false;
    while (!outbox.empty()) {
      std::array<iovec, kMaxPieces> pieces;
      msghdr message = {.msg_iov = pieces.data()};
      for (const protocol::Bytes piece : outbox.Peek(kWantedSendBufferBytes, kMaxPieces)) {
        pieces[message.msg_iovlen++] = {const_cast<std::byte*>(piece.data()), piece.size()};
      }
      const ssize_t bytes = sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
      is_blocked = bytes < 0 && errno == EAGAIN;
      outbox.Consume(std::max<ssize_t>(bytes, 0));
      if (bytes < 0) break;
    }
    if (std::exchange(is_blocked_, is_blocked) == is_blocked) return;
    owner_.Watch(EPOLL_CTL_MOD, socket_.get(), is_blocked ? EPOLLIN | EPOLLOUT : EPOLLIN);
  }

  LocalLinks& owner_;
  const FileDescriptor socket_;
  const pid_t process_;
  std::optional<FileDescriptor> memory_;
  bool is_blocked_ = false;
};

LocalLinks::LocalLinks(Hub& hub, int memory)
    : hub_(hub),
      memory_(memory),
      poller_(epoll_create1(EPOLL_CLOEXEC)),
      waker_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)),
      received_(kBufferBytes) {}

absl::StatusOr<std::unique_ptr<LocalLinks>> LocalLinks::Create(Hub& hub, int memory) {
  std::unique_ptr<LocalLinks> links(new LocalLinks(hub, memory));
  if (links->poller_.get() < 0 || links->waker_.get() < 0) return SystemError("watch sockets");
  links->Watch(EPOLL_CTL_ADD, links->waker_.get(), EPOLLIN | EPOLLET);
  return links;
}

void LocalLinks::Watch(int operation, int descriptor, uint32_t events) const {
  epoll_event event = {events, {.fd = descriptor}};
  BLOCKMAP_CHECK(epoll_ctl(poller_.get(), operation, descriptor, &event) == 0);
}

absl::StatusOr<std::string> LocalLinks::Listen() {
  if (memory_ < 0) return "";
  std::random_device random;
  const std::string name =
      absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random());
  listener_.emplace(NewSocket());
  if (!AtName(bind, *listener_, name) || listen(listener_->get(), SOMAXCONN) != 0) {
    return SystemError("listen for processes of this host");
  }
  // Told only of new callers, the worker does not spin on one that it has no descriptor for.
  Watch(EPOLL_CTL_ADD, listener_->get(), EPOLLIN | EPOLLET);
  return name;
}

bool LocalLinks::Connect(const std::string& name, int pserver) {
  if (memory_ < 0 || name.empty()) return false;
  FileDescriptor socket = NewSocket();
  if (!AtName(connect, socket, name) || !OwnProcessAt(socket)) return false;
  Adopt(std::move(socket), pserver);
  return true;
}

void LocalLinks::Adopt(FileDescriptor socket, std::optional<int> dialed) {
  const std::optional<pid_t> process = OwnProcessAt(socket);
  if (!process) return;
  const int descriptor = socket.get();
  Watch(EPOLL_CTL_ADD, descriptor, EPOLLIN);
  const auto link = links_[descriptor] = std::make_shared<Link>(*this, std::move(socket), *process);
  hub_.Open(*link, dialed);
}

// A trainer goes on to keep a second descriptor of each pserver's memory, and cannot do without any
// of its links. A pserver's job may do without a caller.
void LocalLinks::CheckFiles() {
  const absl::Status has_files = CheckCanOpenFiles(std::ssize(links_) + kSpareFiles);
  if (has_files.ok()) return;
  if (!listener_) return hub_.machine().Fail(has_files);
  hub_.machine().DialStalled(absl::StrCat("no caller can be let in: ", has_files.message()));
}

void LocalLinks::HangUpOn(pid_t process) {
  for (const auto& each : links_) each.second->HangUpOn(process);
}

void LocalLinks::CloseAll() {
  listener_.reset();
  for (const auto& each : std::exchange(links_, {})) each.second->Close();
}

void LocalLinks::Poll(protocol::Duration timeout) {
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
  ready_count_ = std::max(
      epoll_wait(poller_.get(), ready_.data(), ready_.size(), static_cast<int>(milliseconds)), 0);
}

void LocalLinks::Serve() {
  for (const epoll_event& event : std::span(ready_).first(std::exchange(ready_count_, 0))) {
    const int descriptor = event.data.fd;
    if (const auto found = links_.find(descriptor); found != links_.end()) {
      found->second->Serve(event.events);
    } else if (listener_ && descriptor == listener_->get()) {
      Accept();
    }
  }
}

// A few at a time, since any user of the host can call, and go on calling.
void LocalLinks::Accept() {
  for (int count = 0; count < kMaxCallersInATurn; ++count) {
    const int caller = accept4(listener_->get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (caller < 0) return;
    Adopt(FileDescriptor(caller), std::nullopt);
  }
  Watch(EPOLL_CTL_MOD, listener_->get(), EPOLLIN | EPOLLET);
}

void LocalLinks::Wake() const { eventfd_write(waker_.get(), 1); }

}  // namespace blockmap::transport
