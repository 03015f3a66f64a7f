// A trainer's connections to the pservers of its epoch.
#pragma once

#include <cstdint>
#include <vector>

#include "blockmap/client.h"
#include "runtime/client/calls.h"
#include "runtime/job/roster.h"

namespace blockmap::client {

struct PserverLink {
  Connection* connection = nullptr;
  bool takes_steps = false;
  bool shares_memory = false;
  // It was left out while it shared memory, so it may wake up and answer an old lookup there.
  bool may_write_late = false;
  int64_t queued_bytes = 0;  // Of gradients that it has not been told of.
  std::vector<int64_t> ready_blocks;
};

// Between two epochs the trainer's calls go on, and what they send is dropped. Each part of the
// client sends again what is still unanswered once the links are up.
class PserverLinks {
 public:
  // `map` must outlive it.
  explicit PserverLinks(const BlockMap& map);

  // Takes the connections of an epoch that has the map's layout.
  void Attach(const Roster& roster, const Calls& calls);
  void Open() { is_open_ = true; }
  void Detach();
  bool is_open() const { return is_open_; }

  int size() const { return static_cast<int>(links_.size()); }
  const Roster& roster() const { return roster_; }
  int coordinator() const { return roster_.coordinator; }
  const PserverLink& operator[](int pserver) const { return links_[pserver]; }
  bool IsAttached(const Connection& connection) const;
  bool can_share_answers() const { return can_share_answers_; }
  template <typename Visit>
  void ForEachPresent(const Visit& visit) const {
    for (int pserver = 0; pserver < size(); ++pserver) {
      if (roster_.is_present[pserver]) visit(pserver);
    }
  }

  // They take what a Connection's do.
  template <typename... Frame>
  void Send(int pserver, const Frame&... frame) const {
    if (Connection* const connection = OpenConnection(pserver)) connection->Send(frame...);
  }
  template <typename... Frame>
  void Queue(int pserver, const Frame&... frame) const {
    if (Connection* const connection = OpenConnection(pserver)) connection->Queue(frame...);
  }
  // For states and broadcasts, which a coordinator takes from the moment that it is joined.
  void Deposit(const wire::Control& message, wire::Payload attachment = {}) const;
  void set_depository(Connection* coordinator) { depository_ = coordinator; }

  // The start of a header for a frame about `block`.
  wire::Header HeaderFor(wire::Kind kind, const Block& block) const {
    return {.kind = kind, .epoch = roster_.epoch, .block = block.id};
  }
  // For a block whose gradient the pserver has, or can see. One frame tells of many.
  void QueueReady(int pserver, const Block& block);
  // Flushes what is queued once it stands for enough bytes to be worth waking the pserver.
  void NoteQueued(int pserver, int64_t gradient_bytes);
  void Flush(int pserver);

  void OnGone(const Connection& connection);
  // For bytes that are shared in place of being sent.
  void AddTraffic(Traffic traffic);
  Traffic traffic() const;

 private:
  Connection* OpenConnection(int pserver) const {
    return is_open_ ? links_[pserver].connection : nullptr;
  }
  void QueueReadyBlocks(int pserver);

  const BlockMap& map_;
  Roster roster_;
  std::vector<PserverLink> links_;
  Connection* depository_ = nullptr;
  bool is_open_ = false;
  bool can_share_answers_ = true;
  Traffic uncounted_;  // Bytes that no living connection knows of.
};

}  // namespace blockmap::client
