// Adds up the servers' parts of each total, such as a global norm. The sums are exact, so neither
// the layout nor the order of arrival changes a bit.
#pragma once

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/coordinator/members.h"
#include "runtime/kernels/exact_sum.h"

namespace blockmap::coordinator {

// A server that has no part in a stage goes on to the next, so several may be open at once.
class Totals {
 public:
  // `members` must outlive it.
  Totals(const BlockMap& map, const Members& members);

  // The longest message that a server of this plan can have to send or take.
  static int64_t MaxMessageBytes(const BlockMap& map);

  // Answers all of the stage's servers once it has the last one's part.
  absl::Status Add(int server, const wire::Control& message);

 private:
  struct Request {
    bool is_open = false;
    bool is_repeated = false;
    std::vector<int64_t> ids;
  };
  // It is kept from step to step for its memory.
  struct Stage {
    int64_t step = 0;
    int open_requests = 0;
    std::map<int, Request> requests;
    absl::flat_hash_map<int64_t, kernels::ExactSum> sums;
    std::set<std::pair<int64_t, int64_t>> counted;  // With replicas: their ids and first blocks.
  };

  void Answer(Stage& stage) const;

  const Members& members_;
  const bool has_replicas_;
  const int64_t max_totals_;
  int64_t totals_ = 0;  // In all stages.
  std::map<int64_t, Stage> stages_;
};

}  // namespace blockmap::coordinator
