// Where pserver 0 adds up the pservers' parts of each total.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "runtime/kernels/exact_sum.h"
#include "runtime/update/compile.h"

namespace blockmap::server {

// As it travels.
struct PartialTotal {
  int64_t id = 0;
  kernels::ExactSum sum;
};

// A pserver that has no part in a stage goes on to the next, so several may be open at once.
class TotalsDesk {
 public:
  TotalsDesk(const std::vector<update::Stage>& stages, int64_t most_totals);

  absl::Status Add(int pserver, int64_t stage, std::span<const PartialTotal> parts);
  bool IsComplete(int64_t stage) const;

  // Calls answer(pserver, values) for each that has added to the stage, and opens it anew.
  template <typename Answer>
  void Settle(int64_t stage, const Answer& answer) {
    Table& table = tables_.at(stage);
    for (auto& [pserver, request] : table.requests) {
      if (!std::exchange(request.open, false)) continue;
      values_.clear();
      for (const int64_t id : request.ids) values_.push_back(table.sums[id].Value());
      answer(pserver, std::span<const double>(values_));
    }
    for (auto& each : table.sums) each.second = {};
    table.open_requests = 0;
  }

 private:
  struct Request {
    bool open = false;
    std::vector<int64_t> ids;
  };
  struct Table {
    int participants = 0;
    int open_requests = 0;
    std::map<int, Request> requests;
    absl::flat_hash_map<int64_t, kernels::ExactSum> sums;
  };

  const int64_t most_totals_;  // In a stage.
  std::map<int64_t, Table> tables_;
  std::vector<double> values_;
};

}  // namespace blockmap::server
