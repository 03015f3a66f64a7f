// Brings the trainers together in an epoch after the first. It collects what each knows, and finds
// out whether a new process can go on from where the lost one was.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/coordinator/records.h"

namespace blockmap::coordinator {

class Reunion {
 public:
  // The references must outlive it.
  Reunion(const wire::Epoch& epoch, Members& members, const Records& records)
      : epoch_(epoch),
        members_(members),
        records_(records),
        handovers_(members.trainers().size()) {}

  absl::Status OnHandover(int rank, const wire::Control& message);
  bool is_complete() const { return handed_over_ == handovers_.size(); }

  // The rest is for when it is complete.
  const std::vector<wire::Handover>& handovers() const { return handovers_; }
  // The trainer that is furthest in its AllReduces, and in its sums over a step.
  const wire::Handover& MostReduced() const;
  const wire::Handover& MostSummed() const;
  // Tells each trainer that the epoch is in force, and gives it what it may lack. Returns the epoch
  // with its whole reason.
  absl::StatusOr<wire::Epoch> Conclude();

 private:
  absl::Status CheckHasNoRival() const;
  absl::StatusOr<const ResumePoints::Point*> FindPoint(int rank) const;

  const wire::Epoch& epoch_;
  Members& members_;
  const Records& records_;
  std::vector<wire::Handover> handovers_;  // By rank.
  std::vector<bool> has_handed_over_ = std::vector<bool>(handovers_.size());
  size_t handed_over_ = 0;
};

}  // namespace blockmap::coordinator
