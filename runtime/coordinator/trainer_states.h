// What trainers keep for themselves, and checkpoints must hold.
#pragma once

#include <vector>

#include "runtime/checkpoint/writer.h"
#include "runtime/coordinator/members.h"
#include "runtime/job/options.h"

namespace blockmap::coordinator {

class TrainerStates {
 public:
  explicit TrainerStates(const BlockMap& map);

  int64_t max_bytes() const { return limits_.bytes; }
  // Whether a save must wait for trainer 0 to give the tensors that it keeps frozen.
  bool lacks_frozen() const { return needs_frozen_ && frozen_.bytes().empty(); }

  void Restore(const checkpoint::JobRecord& job);
  // Returns whether the state differs from the one before.
  absl::StatusOr<bool> Take(int rank, const Envelope& envelope);
  // For a trainer that has just joined.
  void SendTo(const Trainer& trainer) const;
  checkpoint::JobRecord RecordOf(int64_t step, const Members& members) const;

 private:
  const StateLimits limits_;
  const bool needs_frozen_;
  TensorFile frozen_;
  std::vector<checkpoint::TrainerRecord> own_;  // By rank. Their counts of steps are not kept up.
};

}  // namespace blockmap::coordinator
