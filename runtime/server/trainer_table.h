// A server's trainers: which process has each rank, where it is in its step, and who is missing.
// An async trainer may be away and come back. The process that comes back has another incarnation,
// so the earlier one is never heard again.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/metrics/pserver_log.h"
#include "runtime/server/gradient_inbox.h"

namespace blockmap::server {

struct TrainerSlot {
  enum class Phase {
    kVacant,
    kReserved,  // The trainer has said hello, and waits for the other pservers.
    kAwaitsValues,
    kCopyingValues,
    kAwaitsWrite,
    kIdle,
    kOpen,
    kClosed,
    kLeft,
  };

  bool has_joined() const { return phase > Phase::kReserved; }
  bool is_stepping() const { return phase == Phase::kOpen || phase == Phase::kClosed; }
  bool awaits_done() const {
    return phase == Phase::kClosed || phase == Phase::kAwaitsValues ||
           phase == Phase::kCopyingValues;
  }
  // Whether it is still the process that had `memory`, and can be answered.
  bool IsStill(const std::shared_ptr<TrainerMemory>& memory) const {
    return connection != nullptr && inbox->memory() == memory;
  }
  TrainerTotals totals() const;

  const int rank;
  // The table sets these.
  Phase phase = Phase::kVacant;
  Connection* connection = nullptr;
  // A new process of the rank, while the step that the earlier one left is not yet settled.
  Connection* successor = nullptr;
  std::optional<GradientInbox> inbox;
  std::string batches;  // Of the trainer's terms.
  bool has_ever_joined = false;
  bool is_finished = false;
  std::optional<Duration> away_since;

  // Whoever changes one of these four tells the table, or changes the phase too.
  int64_t steps = 0;  // That this pserver has applied.
  int64_t mark = 0;   // The last save that its later steps are no part of.
  int64_t dones = 0;  // That this process has been sent.
  bool is_paced = false;

  bool wants_values = true;  // With its next Done.
  int64_t round = 0;         // As in its last BeginStep.
  // The last preview that has been worked out for this rank, whether or not it has had it.
  struct {
    int64_t step = 0;
    int64_t preview = 0;
    int64_t serial = 0;
  } previewed;
  bool has_just_stepped = false;     // Then the staleness may keep its values back.
  wire::RequestId open_request = 0;  // To write, or for a preview.
  int requests = 0;                  // For the store, and not yet answered.
  Duration free_since{};
  Duration waited{};
  TrainerTotals uncounted;  // Bytes that neither its connection nor its inbox knows of.
};

class TrainerTable {
 public:
  using Phase = TrainerSlot::Phase;

  // `host` must outlive it.
  explicit TrainerTable(const Host& host);

  TrainerSlot& operator[](int rank) { return slots_[rank]; }
  const TrainerSlot& operator[](int rank) const { return slots_[rank]; }
  std::deque<TrainerSlot>& slots() { return slots_; }
  const std::deque<TrainerSlot>& slots() const { return slots_; }
  int size() const { return static_cast<int>(slots_.size()); }

  int Count(Phase phase) const { return counts_[static_cast<int>(phase)]; }
  int finished() const { return finished_; }
  bool all_have_joined() const { return joined_ == size(); }  // At some time.
  bool all_have_finished() const { return finished_ == size(); }
  bool all_have_left() const { return Count(Phase::kLeft) == size(); }
  // Names the async trainers that the job has given up waiting for.
  const absl::Status& unfinished() const { return unfinished_; }

  // Gives the rank to a process that has said hello, or says why not.
  absl::Status Admit(int rank, Connection& connection, const std::string& batches);
  void Join(Connection& connection, const wire::Join& join = {});
  // Returns the slot if its process has left a step behind, which must be settled before Vacate.
  TrainerSlot* OnGone(Connection& connection);
  void Vacate(TrainerSlot& slot);
  void Finish(TrainerSlot& slot);
  void Leave(TrainerSlot& slot);
  void SetPhase(TrainerSlot& slot, Phase phase);

  // At the end of an epoch, lets go of every connection. The steps of `kept` stay where they are.
  void Suspend(std::span<TrainerSlot* const> kept);
  // For the next, once all slots are vacant. A trainer that has finished will say so again.
  void Reopen();

  // The ranks that the job cannot start without. It is for when they are overdue.
  std::vector<int> NeverJoined() const;
  // Once trainers are overdue or none is left to come: goes on without those that are away, and
  // ends the job when no other is at work.
  void GiveUpOnAbsent(bool is_dismissed, bool keeps_checkpoints);

  void NoteChange(const TrainerSlot& slot);
  // Visits each slot that has changed since the last call.
  void TakeChanges(absl::FunctionRef<void(const TrainerSlot& slot)> visit);

 private:
  bool MayReturn(const TrainerSlot& slot) const;
  absl::Status CheckBatches(const std::string& batches) const;
  absl::Status Reserve(TrainerSlot& slot, Connection& connection);

  const Host& host_;
  std::deque<TrainerSlot> slots_;
  std::array<int, static_cast<int>(Phase::kLeft) + 1> counts_{};
  int joined_ = 0;
  int finished_ = 0;
  absl::Status unfinished_;
  std::vector<bool> is_changed_;
  std::vector<int> changed_;
};

}  // namespace blockmap::server
