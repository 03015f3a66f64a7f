#include "launcher/remote/channel.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <utility>

#include "absl/strings/string_view.h"

namespace blockmap::launcher {
namespace {

using transport::Stream;

// Each direction has this, and then each message after its size in four bytes. What comes before it
// is skipped, since a login script may print.
constexpr absl::string_view kOpening = "\001blockmap launch\001";
constexpr size_t kMaxNoiseBytes = 1 << 20;
constexpr uint32_t kMaxMessageBytes = 64 << 20;

Stream::Result ResultOf(ssize_t bytes) {
  if (bytes > 0) return {static_cast<size_t>(bytes)};
  return {0, bytes == 0 || (errno != EAGAIN && errno != EINTR)};
}

}  // namespace

Channel::Channel(std::unique_ptr<Stream> connection)
    : connection_(std::move(connection)), unsent_(kOpening) {}

Channel::Channel(FileDescriptor in, FileDescriptor out)
    : in_(std::move(in)), out_(std::move(out)), unsent_(kOpening) {
  std::signal(SIGPIPE, SIG_IGN);
  for (const int pipe : {in_.get(), out_.get()}) {
    fcntl(pipe, F_SETFL, fcntl(pipe, F_GETFL) | O_NONBLOCK);
  }
}

Stream::Result Channel::Read(std::span<std::byte> room) {
  if (connection_ != nullptr) return connection_->Read(room);
  return ResultOf(read(in_.get(), room.data(), room.size()));
}

Stream::Result Channel::Write(wire::Bytes bytes) {
  if (connection_ != nullptr) return connection_->Write(std::array{bytes});
  return bytes.empty() ? Stream::Result() : ResultOf(write(out_.get(), bytes.data(), bytes.size()));
}

void Channel::Send(const google::protobuf::MessageLite& message) {
  const auto size = static_cast<uint32_t>(message.ByteSizeLong());
  unsent_.append(reinterpret_cast<const char*>(&size), sizeof size);
  message.AppendToString(&unsent_);
  Flush();
}

// A failure is left for the reading side to find, after what the peer said last.
void Channel::Flush() {
  Stream::Result result;
  do {
    result = Write(wire::BytesOf(unsent_).subspan(sent_));
    sent_ += result.bytes;
  } while (result.bytes > 0 && !result.has_ended && unsent_bytes() > 0);
  const bool has_buffered = connection_ != nullptr && connection_->has_buffered();
  wants_room_ = !result.has_ended && (unsent_bytes() > 0 || has_buffered);
  if (sent_ > unsent_.size() / 2) unsent_.erase(0, std::exchange(sent_, 0));
}

bool Channel::ReadMore() {
  if (!is_open_) return false;
  std::array<char, 64 << 10> room;
  const Stream::Result result = Read(std::as_writable_bytes(std::span(room)));
  received_.append(room.data(), result.bytes);
  // The end is noted only once the last bytes have been looked at.
  is_open_ = result.bytes > 0 || !result.has_ended;
  return result.bytes > 0;
}

bool Channel::TakeMessage(google::protobuf::MessageLite& message) {
  if (!has_begun_) {
    const size_t start = absl::string_view(received_).find(kOpening);
    if (start == std::string::npos) {
      is_open_ &= received_.size() < kMaxNoiseBytes;
      return false;
    }
    received_.erase(0, start + kOpening.size());
    has_begun_ = true;
  }
  uint32_t size = 0;
  if (received_.size() < sizeof size) return false;
  std::memcpy(&size, received_.data(), sizeof size);
  if (size <= kMaxMessageBytes && received_.size() < sizeof size + size) return false;
  if (size > kMaxMessageBytes ||
      !message.ParseFromArray(&received_[sizeof size], static_cast<int>(size))) {
    return is_open_ = false;
  }
  received_.erase(0, sizeof size + size);
  return true;
}

bool Channel::Receive(google::protobuf::MessageLite& message) {
  Flush();
  while (!TakeMessage(message)) {
    if (!ReadMore()) return false;
  }
  return true;
}

std::vector<pollfd> Channel::awaited() const {
  const int in = connection_ != nullptr ? connection_->socket() : in_.get();
  const int out = connection_ != nullptr ? in : out_.get();
  return {{.fd = in, .events = POLLIN}, {.fd = wants_room_ ? out : -1, .events = POLLOUT}};
}

void Channel::Wait(std::chrono::milliseconds most) const {
  std::vector<pollfd> events = awaited();
  poll(events.data(), events.size(), static_cast<int>(most.count()));
}

}  // namespace blockmap::launcher
