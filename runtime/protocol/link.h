// One ordered, reliable connection, as a machine sees it.
#pragma once

#include <string>

#include "runtime/protocol/outbox.h"

namespace blockmap::protocol {

// No method calls back into the machine. A link lives until Machine::Lost returns.
class Link {
 public:
  virtual ~Link() = default;

  // Starts sending what is in the outbox, and goes on until it is empty.
  virtual void Flush() = 0;
  // Cuts the link without sending more. Machine::Lost follows.
  virtual void Close() = 0;
  virtual std::string address() const = 0;
  // The descriptor of the memory that the peer shares, or -1.
  virtual int peer_memory() const = 0;
  // Whether it can be lost although both ends live, and is then worth making again.
  virtual bool can_drop() const { return false; }

  Outbox outbox;
};

}  // namespace blockmap::protocol
