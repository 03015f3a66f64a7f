#include "runtime/connection/connection.h"

#include "base/log.h"

namespace blockmap::connection {
namespace {

constexpr int64_t kMinAcknowledgedBytes = 4096;

}  // namespace

Connection::Connection(Link& link, std::optional<int> line, Heartbeat heartbeat,
                       std::vector<Connection*>& unflushed)
    : can_drop_(link.can_drop()),
      line_(line),
      name_(link.address()),
      heartbeat_(heartbeat),
      unflushed_(unflushed) {
  if (can_drop_) outbox_.KeepSent();
  Attach(link);
}

void Connection::Identify(std::optional<ProcessId> peer, std::string name) {
  peer_ = peer;
  name_ = std::move(name);
}

void Connection::set_state(State state) {
  state_ = state;
  if (is_open()) return;
  decoder_.DropPayload();
  *handle_ = nullptr;
}

void Connection::Attach(Link& link) {
  link_ = &link;
  link.set_connection(*this);
}

void Connection::Queue(const wire::Control& message, wire::RequestId request,
                       wire::Payload attachment) {
  VLOG(2) << "to " << name_ << ": " << wire::Describe(message);
  outbox_.AddControl(message, request, std::move(attachment));
}

void Connection::Queue(wire::Header header, wire::Payload payload, wire::Bytes more) {
  header.payload_bytes = std::ssize(payload.bytes) + std::ssize(more);
  VLOG(2) << "to " << name_ << ": " << wire::Describe(header);
  outbox_.AddData(header, std::move(payload), more);
}

void Connection::Send(const wire::Control& message, wire::RequestId request,
                      wire::Payload attachment) {
  Queue(message, request, std::move(attachment));
  Flush();
}

void Connection::Send(const wire::Header& header, wire::Payload payload, wire::Bytes more) {
  Queue(header, std::move(payload), more);
  Flush();
}

void Connection::Flush() {
  if (!std::exchange(is_unflushed_, true)) unflushed_.push_back(this);
}

void Connection::FlushNow() {
  is_unflushed_ = false;
  if (state_ == State::kClosed || link_ == nullptr) return;
  // An acknowledgement only goes along with other frames, and so wakes no one.
  if (can_resume() && received_bytes() - acknowledged_bytes_ >= kMinAcknowledgedBytes) {
    const wire::Message message;
    message->mutable_ack()->set_received_bytes(acknowledged_bytes_ = received_bytes());
    Queue(*message);
  }
  link_->Flush();
}

}  // namespace blockmap::connection
