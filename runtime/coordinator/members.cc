#include "runtime/coordinator/members.h"

namespace blockmap::coordinator {

Members::Members(const BlockMap& map, Roster roster)
    : roster_(std::move(roster)), servers_(roster_.size()) {
  for (int rank = 0; rank < map.trainers; ++rank) trainers_.push_back({rank});
}

void Members::AddServer(int index, wire::Channel& channel) {
  servers_[index] = {&channel, true};
  ++joined_servers_;
}

void Members::TellServer(int index, const wire::Control& message) const {
  if (servers_[index].channel != nullptr) servers_[index].channel->Send(message);
}

void Members::TellServers(const wire::Control& message) const {
  for (int index = 0; index < server_count(); ++index) TellServer(index, message);
}

void Members::AddTrainer(int rank, Connection& connection) {
  trainers_[rank].connection = &connection;
  const bool is_new = !std::exchange(trainers_[rank].has_ever_joined, true);
  if (is_new) ++joined_trainers_;
  if (joined_trainers_ < std::ssize(trainers_)) return;
  const wire::Message message;
  message->mutable_all_joined();
  for (const Trainer& each : trainers_) {
    if (each.connection != nullptr && (is_new || each.rank == rank))
      each.connection->Send(*message);
  }
}

void Members::Update(const wire::TrainerStatus& status) {
  wire::TrainerStatus& known = trainers_[status.rank()].status;
  finished_ += static_cast<int>(status.is_finished()) - static_cast<int>(known.is_finished());
  known = status;
}

}  // namespace blockmap::coordinator
