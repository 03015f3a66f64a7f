// Knows whom a trainer is waiting for. It tells that to its log, and ends the job when a timeout is
// over.
#pragma once

#include <map>
#include <vector>

#include "runtime/client/steps.h"

namespace blockmap::client {

class Watchdog {
 public:
  // The references must outlive it.
  Watchdog(const BlockMap& map, int rank, connection::Node& node, const Joining& joining,
           const PserverLinks& links, Requests& requests, const Steps& steps)
      : map_(map),
        rank_(rank),
        node_(node),
        joining_(joining),
        links_(links),
        requests_(requests),
        steps_(steps) {}

  absl::Status OnPing(int pserver, const wire::Control& message);
  void OnDone(int pserver) { pings_.erase(pserver); }
  void OnNewEpoch();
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
  const PserverLinks& links_;
  Requests& requests_;
  const Steps& steps_;
  std::map<int, wire::Ping> pings_;  // By pserver: its last since its last Done.
  bool all_have_joined_ = false;
  Duration last_news_of_save_{};
  Duration last_report_{};
};

}  // namespace blockmap::client
