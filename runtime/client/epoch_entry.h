// Takes a trainer from its Join to training in an epoch. In a later one, it sends again whatever
// the caller has asked for and not been answered, so the caller notices only a delay.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/client/trainer_parts.h"

namespace blockmap::client {

class EpochEntry {
 public:
  // The references must outlive it.
  EpochEntry(BlockMap& map, int rank, connection::Node& node, Joining& joining, TrainerParts& parts,
             Buffers& buffers)
      : map_(map), rank_(rank), node_(node), joining_(joining), parts_(parts), buffers_(buffers) {}

  // Whether the process has trained in some epoch.
  bool has_started() const { return has_started_; }
  bool has_new_layout() const { return state_ == State::kAwaitsLayout; }

  void Join();
  // A pserver's first Done in the epoch. With checkpoints the coordinator's needs a notice too.
  absl::Status OnDone(int pserver, const wire::Done& done);
  void OnNotice(int64_t save);
  void OnRestoredPoint(const wire::ResumePoint& point) { first_point_ = point; }
  void OnInForce(const wire::Epoch& epoch) { reason_ = epoch.reason(); }
  // Returns true when the trainer has just begun to train in the epoch.
  bool Advance();
  void TakeNewLayout();
  void Break();

 private:
  enum class State { kOutside, kJoined, kAwaitsLayout, kHasLayout, kInside };

  absl::Status Attach();
  absl::Status FindSteps();
  void GoOn();

  BlockMap& map_;
  const int rank_;
  connection::Node& node_;
  Joining& joining_;
  TrainerParts& parts_;
  Buffers& buffers_;
  State state_ = State::kOutside;
  bool has_started_ = false;
  wire::ResumePoint first_point_;
  std::vector<wire::Epoch> joined_;  // Since the last that it has seen come into force.
  // Of the epoch that is being entered.
  bool gets_values_ = false;
  bool awaits_notice_ = false;
  int64_t notice_ = 0;
  std::vector<int64_t> steps_by_pserver_;
  int64_t steps_ = 0;  // Of this rank, that are applied.
  std::string reason_;
};

}  // namespace blockmap::client
