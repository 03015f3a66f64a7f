// Chooses the moment that a checkpoint holds.
//
// The coordinator announces a save in the notices that follow trainers' steps. Each trainer then
// sends a mark to every server, between two of its steps, and servers put off the steps that
// follow a mark. Once all have marked, the save can be ordered. Until then it may be cancelled, and
// another announced: when a trainer postpones it, or when it and an AllReduce wait for each other.
#pragma once

#include <optional>
#include <vector>

#include "runtime/coordinator/members.h"

namespace blockmap::coordinator {

// Saves are numbered from 1.
class SaveSchedule {
 public:
  // `members` must outlive it.
  SaveSchedule(const Members& members, Mode mode, std::optional<int64_t> staleness)
      : members_(members),
        mode_(mode),
        staleness_(staleness),
        is_postponing_(members.trainers().size()) {}

  void Want() { is_wanted_ = true; }
  void set_wanted(bool is_wanted) { is_wanted_ = is_wanted; }
  bool is_wanted() const { return is_wanted_; }
  // Does nothing unless a save is wanted and none is pending.
  void Announce();
  // All trainers are between steps and hear of it together, so each may hear of it at once.
  void AnnounceToAll();
  void Cancel();
  // In a later epoch: all saves up to `last` are over, and the next may be announced already.
  void StartAfter(int64_t last, bool is_next_announced) {
    ordered_ = cancelled_ = last;
    announced_ = last + (is_next_announced ? 1 : 0);
  }
  // Returns the save's number.
  int64_t Order() { return ordered_ = announced_; }

  int64_t announced() const { return announced_; }
  int64_t cancelled() const { return cancelled_; }
  int64_t ordered() const { return ordered_; }
  // Whether a save is announced, and neither ordered nor cancelled.
  bool is_pending() const { return announced_ > std::max(ordered_, cancelled_); }
  bool all_have_marked() const;
  // Whether all trainers had finished when it was announced.
  bool is_final() const { return is_final_; }
  // What a notice tells a trainer that has had its first values.
  int64_t SaveToTell(const Trainer& trainer) const;
  // Whether it has marked the pending save, so that its next step or write must wait.
  bool IsAwaitedBy(const Trainer& trainer) const {
    return trainer.status.mark() > std::max(ordered_, cancelled_);
  }
  // Among those that could take a step.
  int64_t SlowestSteps() const;

  absl::Status OnPostpone(const Trainer& trainer, const wire::Control& message);
  // It has given its state, marked, finished or gone.
  void EndPostponement(int rank) { is_postponing_[rank] = false; }
  bool IsPostponing(int rank) const { return is_postponing_[rank]; }
  // Whether async trainers are kept waiting by one that steps on to a point where it can be saved.
  bool is_postponed() const;

 private:
  const Members& members_;
  const Mode mode_;
  const std::optional<int64_t> staleness_;
  bool is_wanted_ = false;
  int64_t announced_ = 0;
  int64_t ordered_ = 0;
  int64_t cancelled_ = 0;
  int64_t min_steps_to_hear_ = 0;
  bool is_final_ = false;
  std::vector<bool> is_postponing_;  // By rank.
};

}  // namespace blockmap::coordinator
