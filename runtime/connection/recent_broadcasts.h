// The broadcasts that some trainer may still lack when an epoch ends. Their sender and the
// coordinator both keep them, since either may be the one that is lost.
#pragma once

#include <cstdint>
#include <deque>
#include <tuple>
#include <utility>

#include "runtime/wire/buffer.h"
#include "runtime/wire/message.h"

namespace blockmap::connection {

// A sender's broadcasts come in this order, also if a new process sends some of them again.
inline std::tuple<int64_t, int64_t, int64_t> PlaceOf(const wire::Broadcast& broadcast) {
  return {broadcast.after().steps(), broadcast.after().reductions(), broadcast.serial()};
}

class RecentBroadcasts {
 public:
  struct Kept {
    wire::Broadcast broadcast;
    wire::Payload tensors;
  };

  // Passes over one that it has already.
  void Add(const wire::Broadcast& broadcast, wire::Payload tensors) {
    for (const Kept& each : kept_) {
      if (each.broadcast.sender() == broadcast.sender() &&
          PlaceOf(each.broadcast) >= PlaceOf(broadcast)) {
        return;
      }
    }
    // Every trainer has had all that was sent two steps or two AllReduces ago.
    std::erase_if(kept_, [&](const Kept& each) {
      const wire::ResumePoint& then = each.broadcast.after();
      const bool is_for_step = each.broadcast.step() > then.steps();
      return then.steps() + 2 <= broadcast.after().steps() ||
             (!is_for_step && then.reductions() + 2 <= broadcast.after().reductions());
    });
    kept_.push_back({broadcast, std::move(tensors)});
  }
  const std::deque<Kept>& all() const { return kept_; }

 private:
  std::deque<Kept> kept_;
};

}  // namespace blockmap::connection
