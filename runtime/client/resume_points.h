// The states from which another process could take this trainer's place. The coordinator keeps
// them, and the trainer keeps them too for when the coordinator is lost.
#pragma once

#include <cstdint>
#include <deque>
#include <utility>

#include "runtime/client/pserver_links.h"
#include "runtime/client/state_packer.h"

namespace blockmap::client {

class ResumePoints {
 public:
  // `links` must outlive it.
  explicit ResumePoints(const PserverLinks& links) : links_(links) {}

  // A step that is under way may or may not be applied, so the point before this one stays.
  void Give(StatePacker::Packed state, const wire::ResumePoint& point) {
    std::erase_if(kept_, [&](const Kept& each) { return each.point.steps() != point.steps() - 1; });
    kept_.push_back({std::move(state), point});
    Send(kept_.back());
  }
  // A write to the blocks cannot be taken back.
  void Forget() { kept_.clear(); }
  void Resend() const {
    for (const Kept& each : kept_) Send(each);
  }

 private:
  struct Kept {
    StatePacker::Packed state;
    wire::ResumePoint point;
  };

  void Send(const Kept& kept) const {
    const wire::Message message;
    *message->mutable_state()->mutable_point() = kept.point;
    links_.Deposit(*message, {wire::BytesOf(*kept.state), kept.state});
  }

  const PserverLinks& links_;
  std::deque<Kept> kept_;
};

}  // namespace blockmap::client
