// A process's two streams with one peer, and what it knows of that peer.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/blame.h"
#include "runtime/connection/heartbeat.h"
#include "runtime/connection/link.h"
#include "runtime/wire/decoder.h"
#include "runtime/wire/message.h"
#include "runtime/wire/outbox.h"

namespace blockmap::connection {

class Connection final : public wire::Channel {
 public:
  enum class State {
    kStranger,  // It has not said who it is. Nothing that it does harms the job.
    kGuest,     // It has, and may still go away.
    kMember,    // The job ends if it does.
    kClosing,   // It has been sent a last message, and should now close the link.
    kClosed,
  };

  // `unflushed` is the node's list of the connections to flush when the event is over.
  Connection(Link& link, std::optional<int> line, Heartbeat heartbeat,
             std::vector<Connection*>& unflushed);

  // "trainer 1", or its address while it is a stranger.
  const std::string& name() const { return name_; }
  const std::optional<ProcessId>& peer() const { return peer_; }
  bool is_dialed() const { return line_.has_value(); }
  // What this process has dialed it as.
  std::optional<int> line() const { return line_; }
  State state() const { return state_; }
  bool is_open() const { return state_ < State::kClosing; }
  void Identify(std::optional<ProcessId> peer, std::string name);
  void set_state(State state);

  // From the caller's Hello. It tells this connection from any other, when a link is made again.
  int64_t incarnation() const { return incarnation_; }
  void set_incarnation(int64_t incarnation) { incarnation_ = incarnation; }

  // Everything that an event sends leaves together when it is over.
  void Send(const wire::Control& message) override { Send(message, 0); }
  void Send(const wire::Control& message, wire::RequestId request, wire::Payload attachment = {});
  void Send(const wire::Header& header, wire::Payload payload = {}, wire::Bytes more = {});
  // What is queued waits for the next Send or Flush, so that a peer is not woken for little.
  void Queue(const wire::Control& message, wire::RequestId request = 0,
             wire::Payload attachment = {});
  void Queue(wire::Header header, wire::Payload payload = {}, wire::Bytes more = {});
  void Flush();

  // These are the limits on what the peer may send in one message, and leave unacknowledged.
  int64_t max_message_bytes = wire::kMaxStrangerMessageBytes;
  std::optional<int64_t> max_held_bytes;

  // For work that may outlast it. What it points to is null once the connection is not open.
  const std::shared_ptr<Connection*>& handle() const { return handle_; }
  // It serves a task on the side, so a refusal goes to the handler and does not end the process.
  bool is_errand = false;
  bool is_owed_answer = false;  // Such a caller may have one open request.

  int peer_memory() const { return link_ != nullptr ? link_->peer_memory() : -1; }
  int64_t sent_bytes() const { return outbox_.added_bytes(); }
  int64_t received_bytes() const { return decoder_.received_bytes(); }
  Heartbeat& heartbeat() { return heartbeat_; }
  const Heartbeat& heartbeat() const { return heartbeat_; }
  // Its link is lost, or it has missed two pings.
  bool is_faltering() const { return link_ == nullptr || heartbeat_.has_missed_two_pings(); }

  // The rest is for this folder.
  Link* link() const { return link_; }
  void Attach(Link& link);
  void Detach() { link_ = nullptr; }
  // Whether its streams go on over a new link if this one drops.
  bool can_resume() const { return is_open() && incarnation_ != 0 && can_drop_; }
  void FlushNow();
  wire::Outbox& outbox() { return outbox_; }
  wire::Decoder& decoder() { return decoder_; }

  wire::SharedBuffer attachment;  // Of the control frame that is arriving.
  Duration patience{};  // What is left for a stranger to speak, or a closing peer to close.

 private:
  Link* link_ = nullptr;  // Null while it waits to be resumed.
  const bool can_drop_;
  const std::optional<int> line_;
  std::optional<ProcessId> peer_;
  const std::shared_ptr<Connection*> handle_ = std::make_shared<Connection*>(this);
  std::string name_;
  State state_ = State::kStranger;
  int64_t incarnation_ = 0;
  Heartbeat heartbeat_;
  wire::Outbox outbox_;
  wire::Decoder decoder_;
  int64_t acknowledged_bytes_ = 0;  // Of those received.
  std::vector<Connection*>& unflushed_;
  bool is_unflushed_ = false;
};

}  // namespace blockmap::connection
