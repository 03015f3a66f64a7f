#include "runtime/serving/channel.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <asio/executor_work_guard.hpp>

#include "base/status.h"
#include "runtime/transport/tcp_caller.h"
#include "runtime/wire/text.h"

namespace blockmap::serving {
namespace {

struct Sizes {
  uint32_t message = 0;
  uint32_t payload = 0;
};

absl::Status HungUp() { return absl::UnavailableError("it has hung up"); }

}  // namespace

absl::StatusOr<std::unique_ptr<Channel>> Channel::Dial(const std::string& endpoint,
                                                       const transport::Access& access,
                                                       std::chrono::milliseconds timeout) {
  using Outcome = transport::CallResult::Outcome;
  transport::EventLoop loop(1);
  transport::CallResult result;
  transport::MakeCall(loop, {endpoint, access, transport::Service::kServe, timeout},
                      [&](transport::CallResult given) {
                        result = std::move(given);
                        loop.stop();
                      });
  const auto until_stopped = asio::make_work_guard(loop);
  loop.run();
  if (result.outcome == Outcome::kAccepted)
    return std::make_unique<Channel>(std::move(result.stream), timeout);
  return result.outcome == Outcome::kRefused ? BadInput(result.text)
                                             : absl::UnavailableError(result.text);
}

// A connection may be idle for any time, so only the kernel's probes find a host that is gone.
Channel::Channel(std::unique_ptr<transport::Stream> stream, std::chrono::milliseconds timeout)
    : stream_(std::move(stream)), timeout_(timeout), process_(getpid()) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(stream_->socket(), level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 20);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_KEEPCNT, 4);
}

// A stream shuts its socket down as it ends, which would also cut the parent off.
Channel::~Channel() {
  if (!is_inherited()) return;
  const FileDescriptor nothing(open("/", O_PATH | O_CLOEXEC));
  if (dup3(nothing.get(), stream_->socket(), O_CLOEXEC) < 0) std::ignore = stream_.release();
}

bool Channel::is_inherited() const { return getpid() != process_; }

absl::Status Channel::Await(short event, Timeout wait) const {
  pollfd wanted = {stream_->socket(), event};
  if (poll(&wanted, 1, wait ? static_cast<int>(wait->count()) : -1) != 0) return absl::OkStatus();
  return absl::UnavailableError("it has been silent for " +
                                wire::SecondsText(wait.value_or(timeout_)));
}

absl::Status Channel::Send(const google::protobuf::MessageLite& message, wire::Bytes payload) {
  const std::string text = message.SerializeAsString();
  const Sizes sizes = {static_cast<uint32_t>(text.size()), static_cast<uint32_t>(payload.size())};
  std::array pieces = {std::as_bytes(std::span<const Sizes>(&sizes, 1)), wire::BytesOf(text),
                       payload};
  for (size_t left = sizeof sizes + text.size() + payload.size();;) {
    const transport::Stream::Result result = stream_->Write(pieces);
    if (result.has_ended) return HungUp();
    size_t taken = result.bytes;
    for (wire::Bytes& piece : pieces) {
      const size_t part = std::min(taken, piece.size());
      piece = piece.subspan(part);
      taken -= part;
    }
    if ((left -= result.bytes) == 0 && !stream_->has_buffered()) return absl::OkStatus();
    RETURN_IF_ERROR(Await(POLLOUT, timeout_));
  }
}

absl::Status Channel::Read(std::span<std::byte> room, Timeout wait) {
  while (!room.empty()) {
    const transport::Stream::Result result = stream_->Read(room);
    if ((room = room.subspan(result.bytes)).empty()) break;
    if (result.has_ended) return HungUp();
    if (result.bytes > 0) wait = timeout_;
    RETURN_IF_ERROR(Await(POLLIN, wait));
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Channel::Receive(google::protobuf::MessageLite& message,
                                         int64_t max_message_bytes, Timeout wait) {
  Sizes sizes;
  RETURN_IF_ERROR(Read(std::as_writable_bytes(std::span(&sizes, 1)), wait));
  if (sizes.message > max_message_bytes || sizes.payload > kMaxPayloadBytes) {
    return absl::UnavailableError("it has sent a frame that is too long");
  }
  std::string text(sizes.message, '\0');
  RETURN_IF_ERROR(Read(std::as_writable_bytes(std::span(text)), timeout_));
  if (!message.ParseFromString(text))
    return absl::UnavailableError("it has sent a frame that is damaged");
  return sizes.payload;
}

}  // namespace blockmap::serving
