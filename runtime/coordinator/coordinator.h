// Decides what concerns the whole job: its first values, its checkpoints, AllReduces, totals and
// the commit of async steps. It holds no block, and knows the servers only by their messages.
//
// It runs in pserver 0's process, whose server reports on the trainers. The coordinator relies on
// having that server's report on a trainer before that trainer's next message of its own.
#pragma once

#include <optional>

#include "runtime/coordinator/collectives.h"
#include "runtime/coordinator/commits.h"
#include "runtime/coordinator/startup.h"
#include "runtime/coordinator/totals.h"

namespace blockmap::coordinator {

struct CoordinatorSettings {
  std::optional<int64_t> staleness;
  bool starts_servers = false;  // All of them join it, and serve nothing until it says so.
  // With checkpoints, and else null.
  CheckpointFolder* folder = nullptr;
  BackgroundExecutor* background = nullptr;
};

class Coordinator {
 public:
  // The references must outlive it. `map` has the job's endpoints and trainer count.
  Coordinator(const CoordinatorSettings& settings, const BlockMap& map, connection::Node& node);

  void AddServer(int index, wire::Channel& channel);
  void RemoveServer(int index) { members_.RemoveServer(index); }
  absl::Status OnServerMessage(int index, const wire::Control& message);

  // Whether a trainer's message is the coordinator's, and not a server's.
  static bool IsFor(const wire::Control& message);
  void AddTrainer(int rank, Connection& connection) { members_.AddTrainer(rank, connection); }
  void RemoveTrainer(int rank);
  int64_t MaxStateBytes() const { return saves_ ? saves_->states().max_bytes() : 0; }
  absl::Status OnTrainerMessage(int rank, const Envelope& envelope);

  // Follows the messages of every event.
  void Advance();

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
  absl::Status OnTrainerStatus(const wire::Control& message);
  absl::Status OnSaveMessage(int server, const wire::Control& message);

  connection::Node& node_;
  CheckpointFolder* const folder_;
  bool has_started_;
  Members members_;
  SaveSchedule schedule_;
  // These three are null without checkpoints.
  const std::unique_ptr<Startup> startup_;
  const std::unique_ptr<Saves> saves_;
  const std::unique_ptr<SaveNotices> notices_;
  Collectives collectives_;
  Commits commits_;
  Totals totals_;
};

}  // namespace blockmap::coordinator
