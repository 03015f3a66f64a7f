// Finds the epoch that a trainer is to join: the one that the pservers have agreed to, unless it is
// over. Trainer 0 proposes it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "runtime/client/calls.h"

namespace blockmap::client {

class Regrouping {
 public:
  // The references must outlive it.
  Regrouping(int rank, int trainers, connection::Node& node, Calls& calls)
      : rank_(rank), trainers_(trainers), node_(node), calls_(calls) {}

  // The last in which this process has trained. Its number is 0 before the first.
  const wire::Epoch& in_force() const { return in_force_; }
  const std::optional<wire::Epoch>& forming() const { return forming_; }
  uint32_t broken() const { return broken_; }
  // Whether an epoch of the job has ended, and this process has yet to train in a later one.
  bool is_between_epochs() const { return broken_at_.has_value(); }

  absl::Status OnStanding(int pserver, const wire::Control& message);
  absl::Status OnWelcome(int pserver, const wire::Control& message);
  // Calls every pserver again, which tells it that the epoch is over.
  void Break(const std::string& why);
  // Until the trainer has joined `forming`.
  void Advance();
  void OnInForce(const wire::Epoch& epoch);
  void CheckPatience();

 private:
  void Follow(const wire::Epoch& epoch);
  bool HasFailed(const wire::Epoch& epoch) const;
  bool IsGivenUp(const Call& call) const;
  void Propose();

  const int rank_;
  const int trainers_;
  connection::Node& node_;
  Calls& calls_;
  wire::Epoch in_force_;
  std::optional<wire::Epoch> forming_;
  uint32_t broken_ = 0;
  std::optional<Duration> broken_at_;
  std::optional<Duration> pservers_timeout_;  // If it is shorter than this trainer's.
  std::string cause_;
  bool replaces_trainers_ = false;
};

}  // namespace blockmap::client
