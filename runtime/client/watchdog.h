// Knows whom a trainer is waiting for. It tells that to its log, and ends the job when a timeout is
// over.
#pragma once

#include <vector>

#include "runtime/client/steps.h"

namespace blockmap::client {

class Watchdog {
 public:
  // The references must outlive it.
  Watchdog(const BlockMap& map, int rank, connection::Node& node, const Joining& joining,
           Requests& requests, const Steps& steps)
      : map_(map),
        rank_(rank),
        node_(node),
        joining_(joining),
        requests_(requests),
        steps_(steps),
        pings_(map.pservers.size()) {}

  absl::Status OnPing(int pserver, const wire::Control& message);
  void OnDone(int pserver) { pings_[pserver].Clear(); }
  void OnAllJoined();
  // While it connects, it tells the pservers that have answered which have not.
  void FillPing(wire::Ping& ping) const;
  void Tick();

 private:
  wire::Wait Awaited() const;

  const BlockMap& map_;
  const int rank_;
  connection::Node& node_;
  const Joining& joining_;
  Requests& requests_;
  const Steps& steps_;
  std::vector<wire::Ping> pings_;  // By pserver: its last since its last Done.
  bool all_have_joined_ = false;
  Duration last_news_of_save_{};
  Duration last_report_{};
};

}  // namespace blockmap::client
