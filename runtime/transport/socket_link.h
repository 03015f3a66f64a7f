// A link over a TCP or Unix socket. It belongs to one I/O thread, which does all its reading. Any
// other thread may borrow it for a short write in plain, which saves waking that one.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/connection/link.h"
#include "runtime/transport/dispatcher.h"
#include "runtime/transport/local_socket.h"

namespace blockmap::transport {

class SocketLink final : public connection::Link, public std::enable_shared_from_this<SocketLink> {
 public:
  // `local` has no memory for TCP. `on_lost` is called within the event that ends the link.
  SocketLink(Dispatcher& dispatcher, EventLoop& loop, std::unique_ptr<Stream> stream,
             LocalPeer local, std::function<void(SocketLink& link)> on_lost);

  // These are for use within events.
  void Flush() override;
  void Close() override;
  std::string address() const override { return address_; }
  int peer_memory() const override { return local_.memory ? local_.memory->get() : -1; }
  bool can_drop() const override { return !local_.memory; }
  // If it leads to that local process, it ends as if the process had closed it.
  void HangUpOn(pid_t process) const;
  // Whether the calling thread may write, although the link is not its own.
  bool TryLend();

  EventLoop& loop() const { return loop_; }
  bool is_on_own_thread() const { return loop_.get_executor().running_in_this_thread(); }

  // These are for use between events. After a Flush, one of the first two must be called once.
  void Write();
  void WriteSoon();
  void ReadSoon();
  void EndSoon();

 private:
  void Read();
  // Returns whether the link is still wanted.
  bool Deliver(wire::Bytes bytes, bool ends_batch);
  void WriteWhenThereIsRoom();
  void End();

  Dispatcher& dispatcher_;
  EventLoop& loop_;
  std::unique_ptr<Stream> stream_;  // Null once the link has ended.
  SocketWatch watch_;
  LocalPeer local_;
  const std::string address_;
  const std::function<void(SocketLink&)> on_lost_;

  // Its own thread's.
  std::span<std::byte> awaited_payload_;
  bool was_payload_long_ = false;
  std::vector<wire::Copy> copies_;

  // Guarded by the dispatcher's lock.
  bool is_writing_ = false;  // Some thread has the duty, and only that one may call Peek.
  bool is_lent_ = false;
  bool is_closing_ = false;
};

}  // namespace blockmap::transport
