// A pserver's place for one trainer: its gradients as they come in, and its way to the values.
#pragma once

#include <vector>

#include "runtime/metrics/pserver_log.h"
#include "runtime/metrics/row_profile.h"
#include "runtime/protocol/machine.h"
#include "runtime/update/round.h"

namespace blockmap::server {

class Seat {
 public:
  enum class State {
    kVacant,
    kReserved,  // The trainer has said hello, and waits for the other pservers.
    kDue,       // It waits for all values.
    kIdle,
    kOpen,
    kClosed,
    kLeft,
  };

  // `shard` and `layout` must outlive it, and so must `profile`, which may be null.
  Seat(const update::Shard& shard, const TrainerArena& layout, int rank, RowProfile* profile);

  // Makes room for the gradients, or finds them in the trainer's memory.
  absl::Status Reserve(protocol::Peer& trainer);
  void Open(const protocol::Header& header);
  absl::Status TakeScalar(const protocol::Header& header);
  bool has_scalars() const { return missing_scalars_ == 0; }
  // For kGradient and kGradientRows: first the one, and the other once the payload has come.
  absl::StatusOr<std::span<std::byte>> PlaceGradient(const protocol::Header& header);
  absl::Status TakeGradient(const protocol::Header& header);
  absl::StatusOr<std::span<std::byte>> PlaceOffer(const protocol::Header& header);
  absl::Status TakeAbsence(const protocol::Header& header);
  absl::Status Close();

  void SendValues(int block, int64_t begin, int64_t end, protocol::Outbox& outbox);
  absl::Status SendRows(const protocol::Header& header, protocol::Bytes ids,
                        protocol::Outbox& outbox);

  const update::Contribution& contribution() const { return contribution_; }
  bool has_joined() const { return state > State::kReserved; }
  bool is_stepping() const { return state == State::kOpen || state == State::kClosed; }
  bool is_open_to_a_new_process() const {
    return state == State::kVacant || (is_stepping() && peer == nullptr && successor == nullptr);
  }
  int track() const { return 1 + contribution_.rank; }  // In the trace.
  TrainerTotals totals() const;
  void Detach();

  State state = State::kVacant;
  protocol::Peer* peer = nullptr;
  int64_t steps = 0;    // That this pserver has completed.
  std::string batches;  // Of the trainer's terms.
  bool finished = false;
  bool counts_samples = true;  // Or else its step's samples are only a weight.
  protocol::Duration free_since{};
  protocol::Duration waited{};

  bool has_ever_joined = false;
  bool is_new = false;  // This process has had no Done.
  // A new process of the rank, while the step that the earlier one left is not yet settled.
  protocol::Peer* successor = nullptr;
  std::optional<protocol::Duration> away_since;

  // What it has asked for between steps, if it is due for that reason.
  enum class Wish { kNone, kValues, kLeaveToWrite, kWrittenCheckpoint };
  Wish wish = Wish::kNone;
  struct Meeting {
    std::string purpose;
    Reduction reduction;
    std::vector<double> values;
  };
  std::optional<Meeting> meeting;  // On pserver 0: the AllReduce that it waits in.

  int64_t mark = 0;            // The last save that its later steps are no part of.
  bool is_postponing = false;  // On pserver 0: its last answer to a save was Postpone.
  TensorFile kept;             // On pserver 0: the trainer's own state.
  int64_t position = 0;
  std::string arriving_state;

 private:
  const OwnedBlock* FindBlock(int index) const;
  void PinGradients(bool read_only);
  std::byte* PlaceOf(const OwnedBlock& owned) const;
  // Where in the trainer's memory a record says that the values of so many rows lie.
  absl::StatusOr<std::byte*> SharedRows(const OwnedBlock& owned, int64_t place, int64_t rows) const;

  const update::Shard& shard_;
  const TrainerArena& layout_;
  RowProfile* profile_;
  update::Contribution contribution_;
  std::vector<bool> has_scalar_;
  size_t missing_scalars_ = 0;
  bool shares_memory_ = false;
  Mapping peers_memory_;
  // For what comes over a link, laid out like the shard's arena. A later process of the rank gets
  // the same, since a stuck write to the earlier one may still read it.
  Mapping own_memory_;
  std::byte* memory_ = nullptr;  // One of the two.
  std::vector<std::shared_ptr<void>> pins_;
  std::vector<std::vector<int64_t>> rows_;  // By block: ids, then values that are not shared.
  TrainerTotals uncounted_;                 // Bytes that the link does not know of.
};

// Whether a trainer's ids ascend, and are the block's.
absl::Status CheckRows(std::span<const int64_t> rows, const OwnedBlock& owned);

// "trainer 1, trainer 3", "trainers 1, 4-7" or nothing.
std::string TrainersWhere(const std::vector<Seat>& seats,
                          absl::FunctionRef<bool(const Seat&)> wanted);

}  // namespace blockmap::server
