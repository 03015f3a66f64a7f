// A trainer's connections to the pservers.
#pragma once

#include <vector>

#include "blockmap/client.h"
#include "runtime/connection/node.h"

namespace blockmap::client {

using connection::Connection;
using connection::Duration;
using connection::Envelope;

struct PserverLink {
  Connection* connection = nullptr;  // Not null from the first values until the node's outcome.
  bool takes_steps = false;
  // These two are set before the first values come, so they may be read without the lock.
  bool shares_memory = false;
  uint32_t epoch = 0;
  int64_t queued_bytes = 0;  // Of gradients that it has not been told of.
  std::vector<int64_t> ready_blocks;
};

class PserverLinks {
 public:
  explicit PserverLinks(const BlockMap& map);

  int size() const { return static_cast<int>(links_.size()); }
  PserverLink& operator[](int pserver) { return links_[pserver]; }
  const PserverLink& operator[](int pserver) const { return links_[pserver]; }
  Connection& To(int pserver) const { return *links_[pserver].connection; }
  // The start of a header for a frame about `block`.
  wire::Header HeaderFor(wire::Kind kind, const Block& block) const {
    return {.kind = kind, .epoch = links_[block.pserver].epoch, .block = block.id};
  }

  // For a block whose gradient the pserver has, or can see. One frame tells of many.
  void QueueReady(const Block& block);
  // Flushes what is queued once it stands for enough bytes to be worth waking the pserver.
  void NoteQueued(int pserver, int64_t gradient_bytes);
  void Flush(int pserver);
  void OnGone(const Connection& connection);

  // For bytes that are shared in place of being sent.
  void AddTraffic(Traffic traffic);
  Traffic traffic() const;

 private:
  static void QueueReadyBlocks(PserverLink& link);

  std::vector<PserverLink> links_;
  Traffic uncounted_;  // Bytes that no living connection knows of.
};

}  // namespace blockmap::client
