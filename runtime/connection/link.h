// One ordered, reliable way to a peer, such as a socket. A connection may outlive several.
#pragma once

#include <string>

#include "runtime/wire/frame.h"

namespace blockmap::connection {

class Connection;

// The transport implements it. No method calls back into the node, and a link lives until
// Node::Lost returns. By then it must have stopped reading and writing payloads.
class Link {
 public:
  virtual ~Link() = default;

  // Starts sending, and goes on until nothing is unsent.
  virtual void Flush() = 0;
  // Cuts the link without sending more. Node::Lost follows in a later event.
  virtual void Close() = 0;
  virtual std::string address() const = 0;
  // The descriptor of the memory that the peer shares, or -1.
  virtual int peer_memory() const = 0;
  // Whether it can be lost although both ends live, and is then worth making again.
  virtual bool can_drop() const = 0;

  // For the transport, within events. What Peek returns may be read between events, until Consume.
  int64_t unsent_bytes() const;
  std::span<const wire::Bytes> Peek(size_t max_bytes, size_t max_pieces);
  void Consume(size_t bytes);

  // For the node.
  Connection& connection() const { return *connection_; }
  void set_connection(Connection& connection) { connection_ = &connection; }
  // Sends bytes that are no part of the connection's stream, ahead of it. One call at most.
  void SendFirst(std::string preamble);

 private:
  Connection* connection_ = nullptr;
  std::string preamble_;
  wire::Bytes unsent_preamble_;
  bool has_peeked_preamble_ = false;
};

}  // namespace blockmap::connection
