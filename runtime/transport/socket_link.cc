#include "runtime/transport/socket_link.h"

#include <climits>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "runtime/transport/tcp.h"

namespace blockmap::transport {
namespace {

// After so much, a thread looks at its other links.
constexpr size_t kMaxBytesInATurn = size_t{1} << 20;
// Short frames are read many at a time, and copied from there. A payload that has at least the
// second size left is read straight into its place.
constexpr size_t kReadBufferBytes = size_t{256} << 10;
constexpr size_t kMinDirectReadBytes = size_t{32} << 10;
// A long payload is mostly followed by another, of which little should go through the buffer.
constexpr size_t kReadBytesAfterLongPayload = 4096;

std::span<std::byte> ReadBufferOfThread() {
  thread_local wire::Buffer buffer;
  return buffer.Resize(kReadBufferBytes);
}

}  // namespace

SocketLink::SocketLink(Dispatcher& dispatcher, EventLoop& loop, std::unique_ptr<Stream> stream,
                       LocalPeer local, std::function<void(SocketLink&)> on_lost)
    : dispatcher_(dispatcher),
      loop_(loop),
      stream_(std::move(stream)),
      watch_(loop, stream_->socket()),
      local_(std::move(local)),
      address_(local_.memory ? absl::StrCat("process ", local_.process)
                             : PeerAddress(stream_->socket())),
      on_lost_(std::move(on_lost)) {}

void SocketLink::Flush() {
  if (!is_closing_ && !std::exchange(is_writing_, true)) {
    dispatcher_.WriteAfterEvent(shared_from_this());
  }
}

void SocketLink::Close() {
  if (!std::exchange(is_closing_, true)) dispatcher_.CloseAfterEvent(shared_from_this());
}

void SocketLink::HangUpOn(pid_t process) const {
  if (local_.memory && process == local_.process) stream_->HangUp();
}

bool SocketLink::TryLend() { return is_lent_ = !is_closing_ && !stream_->is_encrypted(); }

void SocketLink::WriteSoon() {
  asio::post(loop_, [self = shared_from_this()] { self->Write(); });
}

void SocketLink::ReadSoon() {
  asio::post(loop_, [self = shared_from_this()] { self->Read(); });
}

void SocketLink::EndSoon() {
  asio::post(loop_, [self = shared_from_this()] { self->End(); });
}

void SocketLink::WriteWhenThereIsRoom() {
  watch_.WhenWritable([self = shared_from_this()] { self->Write(); });
}

void SocketLink::Write() {
  std::unique_lock lock = dispatcher_.Lock();
  Stream::Result result;
  bool is_blocked = false;
  for (size_t total = 0; !is_closing_ && !result.has_ended && !is_blocked; total += result.bytes) {
    is_writing_ = unsent_bytes() > 0 || stream_->has_buffered();
    if (!is_writing_ || total >= kMaxBytesInATurn) break;
    const std::span<const wire::Bytes> pieces = Peek(2 * kMaxBytesInATurn, IOV_MAX);
    lock.unlock();
    result = stream_->Write(pieces);
    lock = dispatcher_.Lock();
    Consume(result.bytes);
    is_blocked = stream_->has_buffered() || (result.bytes == 0 && !pieces.empty());
  }
  const bool was_lent = std::exchange(is_lent_, false);
  const bool is_closing = is_closing_;
  // A failure is left for the reading side to find, after what the peer said last.
  const bool has_more = is_writing_ && !result.has_ended;
  lock.unlock();
  if (is_closing) {
    if (was_lent) EndSoon();
  } else if (has_more) {
    is_blocked && !was_lent ? WriteWhenThereIsRoom() : WriteSoon();
  }
}

bool SocketLink::Deliver(wire::Bytes bytes, bool ends_batch) {
  bool is_wanted = true;
  const auto receive = [&] {
    copies_.clear();
    dispatcher_.node().Receive(*this, bytes, copies_);
    awaited_payload_ = connection().decoder().AwaitedPayload();
    is_wanted = !is_closing_;
    return copies_.empty() && (ends_batch || !is_wanted);
  };
  do {
    dispatcher_.CallInBatch(receive);
    for (const wire::Copy& copy : copies_) std::memcpy(copy.to, copy.from.data(), copy.from.size());
  } while (!copies_.empty());
  return is_wanted;
}

void SocketLink::Read() {
  for (size_t total = 0; stream_ != nullptr;) {
    std::span<std::byte> room = ReadBufferOfThread();
    const bool is_direct = awaited_payload_.size() >= kMinDirectReadBytes ||
                           (was_payload_long_ && !awaited_payload_.empty());
    if (is_direct) {
      room = awaited_payload_.first(std::min(awaited_payload_.size(), kMaxBytesInATurn));
    } else if (was_payload_long_) {
      room = room.first(kReadBytesAfterLongPayload);
    }
    const Stream::Result result = stream_->Read(room);
    if (result.bytes > 0) was_payload_long_ = is_direct;
    const bool is_drained = result.bytes < room.size();
    const bool ends_turn = is_drained || (total += result.bytes) >= kMaxBytesInATurn;
    if (!Deliver(room.first(result.bytes), ends_turn)) return;
    if (result.has_ended) return End();
    if (is_drained) return watch_.WhenReadable([self = shared_from_this()] { self->Read(); });
    if (ends_turn) return ReadSoon();
  }
}

void SocketLink::End() {
  if (stream_ == nullptr) return;
  bool has_ended = false;
  dispatcher_.Call([&] {
    is_closing_ = true;
    // The thread that has borrowed the link calls again when it is done.
    if (is_lent_) return;
    has_ended = true;
    dispatcher_.node().Lost(*this, "its connection was closed");
    on_lost_(*this);
  });
  if (!has_ended) return;
  watch_.Stop();
  stream_.reset();
  local_.memory.reset();
}

}  // namespace blockmap::transport
