// The links that are open, and the I/O thread of each.
#pragma once

#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "runtime/transport/socket_link.h"

namespace blockmap::transport {

class LinkTable {
 public:
  // Both must outlive it.
  LinkTable(Dispatcher& dispatcher, Threads& threads)
      : dispatcher_(dispatcher), threads_(threads) {}

  // Between events: gives the node a new link, on the thread that has the fewest. `dialed` is the
  // pserver that we called, if we did.
  void Open(std::unique_ptr<Stream> stream, LocalPeer local, std::optional<int> dialed);

  // These two are for use within an event.
  int64_t size() const { return std::ssize(links_); }
  void HangUpOn(pid_t process) const;

 private:
  EventLoop& TakeLoop();

  Dispatcher& dispatcher_;
  Threads& threads_;
  // Guarded by the dispatcher's lock.
  absl::flat_hash_map<const SocketLink*, std::shared_ptr<SocketLink>> links_;
  absl::flat_hash_map<const EventLoop*, int> loads_;
};

}  // namespace blockmap::transport
