// A trainer's AllReduces and sums over a step. It keeps the last results, since a coordinator may
// be lost when only some trainers have them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/client/steps.h"

namespace blockmap::client {

class Reductions {
 public:
  // The references must outlive it.
  Reductions(const BlockMap& map, PserverLinks& links, Requests& requests, const Steps& steps)
      : map_(map), links_(links), requests_(requests), steps_(steps) {}

  absl::Status AllReduce(const std::string& purpose, Reduction reduction, std::span<double> values);
  absl::Status SumOverStep(std::span<double> values);
  // Again, for a new epoch.
  void Send();
  absl::Status OnResult(const Envelope& envelope);

  bool is_complete() const { return is_complete_; }
  // Of complete AllReduces.
  int64_t count() const { return count_; }
  void StartAt(int64_t count) { count_ = count; }
  void Describe(wire::Handover& handover) const;

 private:
  absl::Status Begin(std::span<double> values);

  const BlockMap& map_;
  PserverLinks& links_;
  Requests& requests_;
  const Steps& steps_;
  wire::AllReduce call_;  // Without its values.
  std::span<double> values_;
  bool is_complete_ = false;
  int64_t count_ = 0;
  std::vector<double> last_result_;
  int64_t summed_step_ = 0;
  std::vector<double> sums_;  // Over that step, end to end.
  std::vector<size_t> sum_ends_;
};

}  // namespace blockmap::client
