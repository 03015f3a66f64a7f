// Receives a trainer's parameters, and the Done that follows them from each pserver.
#pragma once

#include <optional>
#include <vector>

#include "runtime/client/steps.h"

namespace blockmap::client {

class Parameters {
 public:
  // The references must outlive it.
  Parameters(const BlockMap& map, Buffers& buffers, PserverLinks& links, const Steps& steps);

  absl::StatusOr<wire::Destination> Place(int pserver, const wire::Header& header) const;
  absl::Status OnDone(int pserver, const wire::Control& message);
  // Once every pserver has sent its first Done: how many steps of this rank they have applied.
  absl::StatusOr<int64_t> FirstStep(int rank) const;

  // Once the answers are in, and without the lock: copies what cannot be read in place.
  void Deliver();

  ValueOrigin origin() const { return origin_; }
  double learning_rate() const;
  // The first that the last step has added up, if any.
  std::optional<double> total() const;

 private:
  struct Source {
    int64_t value_bytes = 0;  // Of the blocks that trainers hold.
    std::optional<int64_t> first_step;
    std::optional<double> rate;
    std::optional<double> total;
  };

  Buffers& buffers_;
  PserverLinks& links_;
  const Steps& steps_;
  std::vector<Source> sources_;  // By pserver.
  std::vector<int> undelivered_;
  ValueOrigin origin_ = ValueOrigin::kStartupProgram;
};

}  // namespace blockmap::client
