// AllReduce and broadcasts among the trainers that have not finished. One with fewer batches comes
// to an AllReduce early, and is then told to take steps without samples, so that the others can get
// there too.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/coordinator/save_notices.h"

namespace blockmap::coordinator {

class Collectives {
 public:
  // The references must outlive it. Without checkpoints the pointers are null.
  Collectives(connection::Node& node, const Members& members, Mode mode, SaveSchedule& schedule,
              const Saves* saves, const SaveNotices* notices)
      : node_(node),
        members_(members),
        mode_(mode),
        schedule_(schedule),
        saves_(saves),
        notices_(notices) {}

  absl::Status OnAllReduce(const Trainer& trainer, const Envelope& envelope);
  absl::Status OnBroadcast(const Trainer& sender, const Envelope& envelope) const;
  // In a later epoch: a trainer that lacks one of these results gets it when it calls again.
  void Restore(const wire::Handover& most_reduced, const wire::Handover& most_summed) {
    most_reduced_ = most_reduced;
    most_summed_ = most_summed;
  }
  void OnGone(int rank) {
    calls_.erase(rank);
    step_calls_.erase(rank);
  }
  void Advance();

  bool IsWaiting(int rank) const { return calls_.contains(rank) || step_calls_.contains(rank); }
  // One that has postponed a save and waits here could not answer another before this ends.
  bool can_all_answer_a_save() const;
  Duration last_end() const { return last_end_; }

 private:
  struct Call {
    wire::RequestId request = 0;
    wire::AllReduce::Operation operation = wire::AllReduce::SUM;
    std::string purpose;
    std::vector<double> values;
    int64_t step = 0;
  };
  using Calls = std::map<int, Call>;  // By rank.

  static std::string Describe(int rank, const Call& call);
  static absl::StatusOr<std::vector<double>> Combine(const Calls& calls);
  // Returns false unless the call was completed in an earlier epoch.
  bool AnswerAgain(const Trainer& trainer, const Envelope& envelope) const;
  void AdvanceStepCalls();
  void End();
  // Returns false if the end has to wait for a save.
  bool AnnounceSave();
  void UnblockSave();
  bool IsBlocked(const Trainer& trainer) const;
  // Tells the trainers that `is_chosen` picks to take a step and call again.
  void SendBack(int64_t save, absl::FunctionRef<bool(const Trainer&)> is_chosen);

  connection::Node& node_;
  const Members& members_;
  const Mode mode_;
  SaveSchedule& schedule_;
  const Saves* const saves_;
  const SaveNotices* const notices_;
  Calls calls_;
  Calls step_calls_;  // Sums over the trainers of one step. They may have begun it.
  Duration last_end_{};
  wire::Handover most_reduced_;
  wire::Handover most_summed_;
};

}  // namespace blockmap::coordinator
