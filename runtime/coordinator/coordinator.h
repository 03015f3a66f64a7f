// Decides what concerns the whole job: its first values, its checkpoints, AllReduces, totals and
// the commit of steps. It lasts for one epoch. It holds no block, and knows the servers only by
// their messages.
//
// It runs in one pserver's process, at first pserver 0's, whose server reports on the trainers. The
// coordinator relies on having that server's report on a trainer before that trainer's next message
// of its own.
#pragma once

#include <optional>
#include <set>

#include "runtime/coordinator/collectives.h"
#include "runtime/coordinator/commits.h"
#include "runtime/coordinator/reunion.h"
#include "runtime/coordinator/startup.h"
#include "runtime/coordinator/totals.h"

namespace blockmap::coordinator {

struct CoordinatorSettings {
  wire::Epoch epoch;
  std::optional<int64_t> staleness;
  bool starts_servers = false;  // All of them join it, and serve nothing until it says so.
  // With checkpoints, and else null.
  CheckpointFolder* folder = nullptr;
  BackgroundExecutor* background = nullptr;
};

class Coordinator {
 public:
  // The references must outlive it. `map` has the job's endpoints and trainer count.
  Coordinator(const CoordinatorSettings& settings, const BlockMap& map, connection::Node& node,
              Records& records);

  void AddServer(int index, wire::Channel& channel);
  void RemoveServer(int index) { members_.RemoveServer(index); }
  absl::Status OnServerMessage(int index, const wire::Control& message);

  // Whether a trainer's message is the coordinator's, and not a server's.
  static bool IsFor(const wire::Control& message);
  void AddTrainer(int rank, Connection& connection) { members_.AddTrainer(rank, connection); }
  void RemoveTrainer(int rank);
  absl::Status OnTrainerMessage(int rank, const Envelope& envelope);

  // Follows the messages of every event.
  void Advance();
  void OnTick();
  // When its epoch ends: leaves in the records what the next coordinator needs.
  void Retire();
  bool has_started() const { return has_started_; }
  // Whether every trainer waits to hear that it may go.
  bool are_all_leaving() const { return std::ssize(leaving_) == std::ssize(members_.trainers()); }

  const Members& members() const { return members_; }
  const Collectives& collectives() const { return collectives_; }
  const SaveSchedule& schedule() const { return schedule_; }
  bool is_writing() const { return saves_ && saves_->is_writing(); }
  // Once all trainers have finished: whether what they have left is saved, and else why not.
  bool has_saved_last() const { return !saves_ || saves_->is_done(); }
  absl::Status save_failure() const { return saves_ ? saves_->failure() : absl::OkStatus(); }

 private:
  // Returns whether the servers have been started.
  bool StartServers();
  bool StartLaterEpoch();
  absl::Status OnState(int rank, const Envelope& envelope);
  absl::Status OnBroadcast(int rank, const Envelope& envelope);
  absl::Status OnTrainerStatus(const wire::Control& message);
  absl::Status OnSaveMessage(int server, const wire::Control& message);

  connection::Node& node_;
  const wire::Epoch epoch_;
  Records& records_;
  CheckpointFolder* const folder_;
  bool has_started_;
  Members members_;
  SaveSchedule schedule_;
  std::optional<Reunion> reunion_;  // In an epoch after the first.
  std::set<int> leaving_;
  // These three are null without checkpoints, and the first in a later epoch too.
  const std::unique_ptr<Startup> startup_;
  const std::unique_ptr<Saves> saves_;
  const std::unique_ptr<SaveNotices> notices_;
  Collectives collectives_;
  Commits commits_;
  Totals totals_;
};

}  // namespace blockmap::coordinator
