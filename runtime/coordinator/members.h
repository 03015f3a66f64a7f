// The job's servers and trainers, as the coordinator knows them.
#pragma once

#include <vector>

#include "blockmap/block_map.h"
#include "runtime/connection/node.h"
#include "runtime/job/roster.h"

namespace blockmap::coordinator {

using connection::Connection;
using connection::Duration;
using connection::Envelope;

struct Trainer {
  bool is_present() const { return status.phase() != wire::TrainerStatus::ABSENT; }

  int rank = 0;
  wire::TrainerStatus status;        // As one server last reported it.
  Connection* connection = nullptr;  // From its Join until it is gone.
  bool has_ever_joined = false;
  // What it is to be sent of the states that checkpoints hold. One that has trained has its own.
  bool lacks_frozen = true;
  bool lacks_own = true;
};

class Members {
 public:
  Members(const BlockMap& map, Roster roster);

  const Roster& roster() const { return roster_; }
  int server_count() const { return static_cast<int>(servers_.size()); }
  void AddServer(int index, wire::Channel& channel);
  void RemoveServer(int index) { servers_[index].channel = nullptr; }
  // At some time.
  bool HasServerJoined(int index) const { return servers_[index].has_joined; }
  bool all_servers_have_joined() const { return joined_servers_ == roster_.count(); }
  // A server that is not connected is passed over.
  void TellServer(int index, const wire::Control& message) const;
  void TellServers(const wire::Control& message) const;

  const std::vector<Trainer>& trainers() const { return trainers_; }
  bool IsRank(int64_t rank) const { return rank >= 0 && rank < std::ssize(trainers_); }
  // Tells trainers once all have joined, since no step times out before that.
  void AddTrainer(int rank, Connection& connection);
  void RemoveTrainer(int rank) { trainers_[rank].connection = nullptr; }
  void Update(const wire::TrainerStatus& status);
  // For a job that resumes, until the server's reports come.
  void SetSteps(int rank, int64_t steps) { trainers_[rank].status.set_steps(steps); }
  void SetLacks(int rank, bool frozen, bool own) {
    trainers_[rank].lacks_frozen = frozen;
    trainers_[rank].lacks_own = own;
  }
  bool all_have_finished() const { return finished_ == std::ssize(trainers_); }

 private:
  struct Server {
    wire::Channel* channel = nullptr;
    bool has_joined = false;
  };

  const Roster roster_;
  std::vector<Server> servers_;
  int joined_servers_ = 0;
  std::vector<Trainer> trainers_;
  int joined_trainers_ = 0;
  int finished_ = 0;
};

}  // namespace blockmap::coordinator
