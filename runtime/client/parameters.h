// Receives a trainer's parameters, and the Done that follows them from each pserver.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/client/buffers.h"
#include "runtime/client/steps.h"

namespace blockmap::client {

class Parameters {
 public:
  // The references must outlive it.
  Parameters(Buffers& buffers, PserverLinks& links, const Steps& steps)
      : buffers_(buffers), links_(links), steps_(steps) {}

  // Once the links are attached. The parameters follow the new owners when values are next due,
  // since the caller may be reading them until then.
  absl::Status OnNewEpoch();

  absl::StatusOr<wire::Destination> Place(int pserver, const wire::Header& header) const;
  // For a Done that the caller does not wait for, too.
  void NoteFigures(const wire::Done& done);
  void ForgetTotal() { total_.reset(); }
  void set_origin(const wire::Done& first);
  // The caller has waited for values, and all have come.
  void OnComplete();
  // Once the answers are in, and without the lock: copies what cannot be read in place.
  absl::Status Deliver();

  ValueOrigin origin() const { return origin_; }
  double learning_rate() const { return rate_; }
  // The first that the last step has added up, if any.
  std::optional<double> total() const { return total_; }

 private:
  Buffers& buffers_;
  PserverLinks& links_;
  const Steps& steps_;
  std::optional<Buffers::Owners> new_owners_;
  int64_t shared_bytes_ =
      0;  // Of the blocks that are read in place or copied from pservers' memory.
  // These two are the caller's once the answers are in.
  bool is_undelivered_ = false;
  std::optional<Buffers::Owners> owners_to_follow_;
  ValueOrigin origin_ = ValueOrigin::kStartupProgram;
  double rate_ = 0;
  std::optional<double> total_;
};

}  // namespace blockmap::client
