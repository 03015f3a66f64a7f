// The coordinator's side of a migration, which gives the job another layout or brings back pservers
// that it lacks. Until it is ready it can fail, and the job then goes on as it was.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "runtime/pserver/epoch_service.h"

namespace blockmap::pserver {

class Migration {
 public:
  // The references must outlive it. `target` has the layout, endpoints and pservers that the next
  // epoch is to have, and `map` is the JSON of that layout.
  Migration(const Context& context, EpochService& service, wire::Epoch target, std::string map);

  const wire::Epoch& target() const { return target_; }
  // Present once it is over. If it is OK, every process is waiting for the epoch to end.
  const std::optional<absl::Status>& outcome() const { return outcome_; }
  void Fail(const absl::Status& failure);
  // Without a word, since the epoch ends.
  void HangUp();

  bool HasLine(int line) const { return pservers_.contains(line); }
  void OnOpened(Connection& pserver);
  void OnDialFailed(int line, const std::string& reason);
  void OnControl(const Connection& pserver, const wire::Control& message);
  void OnGone(const Connection& pserver);
  void OnTrainerExpects(int rank) { expecting_.insert(rank); }
  void Advance();

 private:
  enum class State { kStaging, kCopying, kAwaitsMoment, kAwaitsHold, kSettling, kLastCopy };
  struct Pserver {
    int index = 0;
    Connection* connection = nullptr;
    bool owes_answer = true;
  };

  void Order(State state, const wire::Control& message);
  void Copy(bool is_last);
  void Settle();
  absl::Status CheckTrainingGoesOn() const;

  const Context& context_;
  EpochService& service_;
  const wire::Epoch target_;
  std::shared_ptr<const std::string> layouts_;
  std::map<int, Pserver> pservers_;  // By line.
  State state_ = State::kStaging;
  int unanswered_ = 0;
  int passes_ = 0;
  int64_t bytes_ = 0;  // Of this pass, and of the one before.
  int64_t earlier_bytes_ = 0;
  int64_t spared_save_ = 0;
  std::set<int> expecting_;  // Ranks.
  std::optional<absl::Status> outcome_;
};

}  // namespace blockmap::pserver
