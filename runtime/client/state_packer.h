// Turns what a trainer keeps for itself into the safetensors that travel to the coordinator.
#pragma once

#include <memory>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "blockmap/client.h"
#include "runtime/job/options.h"

namespace blockmap::client {

class StatePacker {
 public:
  using Packed = std::shared_ptr<const std::string>;

  explicit StatePacker(const BlockMap& map);

  int64_t max_bytes() const { return limits_.bytes; }
  // Either the state's frozen tensors, or all the others and its notes.
  absl::StatusOr<Packed> Pack(const TrainerState& state, bool frozen) const;

 private:
  const StateLimits limits_;
  absl::flat_hash_set<std::string> frozen_names_;
};

}  // namespace blockmap::client
