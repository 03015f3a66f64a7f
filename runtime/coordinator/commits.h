// The coordinator's side of the two-phase commit of steps. A step is committed once every
// server that takes steps has its whole part, and all then apply the steps in that order.
#pragma once

#include <vector>

#include "runtime/coordinator/save_schedule.h"

namespace blockmap::coordinator {

class Commits {
 public:
  // The references must outlive it.
  Commits(const BlockMap& map, const Members& members, const SaveSchedule& schedule);

  // For a prepared or a withdraw.
  absl::Status OnVote(int server, const wire::Control& message);
  // For a sync step, of which there is one at a time.
  absl::Status OnStepPrepared(int server, const wire::Control& message);
  void Advance();

 private:
  struct Votes {
    std::vector<int64_t> steps;  // By server: what it has prepared, or 0. Steps count from 1.
    int count = 0;
  };

  void Commit(int rank);

  const Members& members_;
  const SaveSchedule& schedule_;
  const bool is_async_;
  const std::vector<bool> takes_steps_;  // By server.
  const int voters_;
  std::vector<bool> has_prepared_;  // By server.
  int prepared_ = 0;
  std::vector<Votes> votes_;    // By rank.
  std::vector<int> unanimous_;  // Ranks, in the order in which they became so.
};

}  // namespace blockmap::coordinator
