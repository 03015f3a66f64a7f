// What the parts of a server share.
#pragma once

#include "runtime/connection/node.h"
#include "runtime/job/roster.h"
#include "runtime/memory/arenas.h"
#include "runtime/metrics/row_profile.h"
#include "runtime/metrics/trace.h"
#include "runtime/update/shard.h"

namespace blockmap::server {

using connection::Connection;
using connection::Duration;
using connection::Envelope;

struct Host {
  const BlockMap& map() const { return shard.map(); }
  const std::vector<OwnedBlock>& blocks() const { return shard.arena().blocks; }

  // The coordinator learns of trainers and steps from the server of its own process.
  bool has_coordinator() const { return roster.coordinator == index; }
  bool IsPrimaryOf(const OwnedBlock& owned) const {
    return roster.PrimaryOf(*owned.block) == index;
  }
  // It is dropped if the coordinator is not there, in which case the job or its epoch is ending.
  void TellCoordinator(const wire::Control& message) const {
    if (coordinator != nullptr) coordinator->Send(message);
  }
  // For a failure that is no peer's fault.
  void Fail(const absl::Status& failure) const;
  // For a fault that is found after the event that brought it.
  void Blame(int rank, const absl::Status& fault) const;

  const int index;
  connection::Node& node;
  update::Shard& shard;
  Trace& trace;
  RowProfile* const profile;  // May be null.
  const bool is_resilient;    // The job can get over the loss of a process.
  const TrainerArena trainer_layout{shard.map()};
  Roster roster{shard.map().pservers.size()};
  wire::Channel* coordinator = nullptr;
};

// In the trace, the pserver's own steps come first, and then what it receives from each trainer.
inline constexpr int kStepTrack = 0;
inline int TrackOfTrainer(int rank) { return 1 + rank; }
std::vector<std::string> TrackNames(int trainers);

}  // namespace blockmap::server
