// Leaves this trainer's resume points with the coordinator, and again with a new coordinator.
#pragma once

#include <utility>

#include "runtime/client/pserver_links.h"
#include "runtime/client/state_packer.h"
#include "runtime/connection/recent_points.h"

namespace blockmap::client {

class ResumePoints {
 public:
  // `links` must outlive it.
  explicit ResumePoints(const PserverLinks& links) : links_(links) {}

  void Give(StatePacker::Packed state, const wire::ResumePoint& point) {
    kept_.Add({point, std::move(state)});
    Send(kept_.all().back());
  }
  void Forget() { kept_.Forget(); }
  void Resend() const {
    for (const Kept::Point& each : kept_.all()) Send(each);
  }

 private:
  using Kept = connection::RecentPoints<StatePacker::Packed>;

  void Send(const Kept::Point& kept) const {
    const wire::Message message;
    *message->mutable_state()->mutable_point() = kept.where;
    links_.Deposit(*message, {wire::BytesOf(*kept.state), kept.state});
  }

  const PserverLinks& links_;
  Kept kept_;
};

}  // namespace blockmap::client
