// Knows what a pserver is waiting for. It tells that to its log, its peers and `blockmap status`,
// and ends the job when a timeout is over.
#pragma once

#include <optional>
#include <string>

#include "runtime/coordinator/coordinator.h"
#include "runtime/server/server.h"

namespace blockmap::pserver {

using connection::Connection;
using connection::Duration;
using connection::Envelope;

class Watchdog {
 public:
  // The references must outlive it. `coordinator` is null unless it is in this process.
  Watchdog(int index, const BlockMap& map, connection::Node& node, server::Server& server,
           const coordinator::Coordinator* coordinator);

  // A pserver that this one cannot do without, and that has yet to join it.
  void set_absent_pserver(std::optional<int> index) { absent_pserver_ = index; }
  // A guest's ping says which other pserver keeps it from joining.
  absl::Status OnPing(const Connection& connection, const wire::Control& message);
  void OnTrainerJoined() { unreached_.clear(); }

  void FillPing(const Connection& connection, wire::Ping& ping) const;
  std::string StatusLine() const;
  void Tick(bool is_dismissed);

 private:
  wire::Wait Awaited() const;
  void AddAwaitedTrainers(wire::Wait& wait) const;
  bool IsInAllReduce(int rank) const;
  bool is_writing() const;
  Duration waited() const;
  void CheckAbsences(bool is_dismissed);
  void CheckStepTimeout();

  const int index_;
  const BlockMap& map_;
  connection::Node& node_;
  server::Server& server_;
  const coordinator::Coordinator* const coordinator_;
  const bool takes_steps_;
  std::optional<int> absent_pserver_;
  std::string unreached_;
  Duration last_news_of_save_{};  // From another pserver.
  Duration last_report_{};
};

}  // namespace blockmap::pserver
