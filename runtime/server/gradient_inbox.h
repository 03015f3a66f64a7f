// One trainer's step, as it comes in. Frames go on arriving while the update runs, so the update
// reads a copy of the books, which is brought up to date between its slices.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/server/trainer_memory.h"
#include "runtime/update/round.h"

namespace blockmap::server {

// A block is named by its index among the pserver's own.
class GradientInbox {
 public:
  // `host` must outlive it.
  GradientInbox(const Host& host, int rank, std::shared_ptr<TrainerMemory> memory);

  const std::shared_ptr<TrainerMemory>& memory() const { return memory_; }
  // Gradients' bytes that were read in place, and so are not among those of the link.
  int64_t shared_bytes() const { return shared_bytes_; }

  absl::StatusOr<wire::Destination> PlaceOffer(int block, const wire::Header& header) const;

  void Open(const wire::BeginStep& begin);
  wire::BeginStep::Purpose purpose() const { return purpose_; }
  // Among the previews of its step.
  int64_t preview() const { return preview_; }
  std::optional<int64_t> collectives() const { return collectives_; }
  absl::Status TakeScalar(const wire::Scalar& scalar);
  bool has_scalars() const { return missing_scalars_ == 0; }
  bool counts_samples() const { return counts_samples_; }
  // First the one, and the other once the payload has come.
  absl::StatusOr<wire::Destination> PlaceGradient(int block, const wire::Header& header);
  absl::Status TakeGradient(int block, const wire::Header& header);
  // Likewise for a list of blocks whose gradients are in place already.
  absl::StatusOr<wire::Destination> PlaceReady(const wire::Header& header);
  absl::Status TakeReady();
  absl::Status TakeSkip(int block);
  // It comes before the block's frames.
  absl::Status TakeAssign(int block);
  absl::Status Close();

  // Before the rows of a block that has come are read. It needs no lock.
  void WidenRows(int block) const;

  // Once it is closed, these need no lock. The first is absent if the trainer has no gradient.
  std::optional<kernels::Source> GradientOf(int block) const;
  std::span<const int> assigned_blocks() const { return assigned_; }

  // Adds what has come since the last call to the contribution. It tells each block that has got
  // more, and how many bytes.
  void Publish(absl::FunctionRef<void(int block, int64_t bytes)> on_arrival);
  const update::Contribution& contribution() const { return contribution_; }

 private:
  struct Arrival {
    int64_t elements = 0;          // Rows come all at once, and then count as the whole block.
    bool has_no_gradient = false;  // It is skipped or assigned.
    bool is_changed = false;
    kernels::Source rows;
    wire::SharedBuffer row_payload;  // Ids, and then the values unless they are shared.
    wire::Bytes halves;  // If the values have come in 16 bits. `rows` then points to `widened`.
    wire::SharedBuffer widened;
  };

  std::span<std::byte> RangeOf(const OwnedBlock& owned, const wire::Header& header) const;
  void NoteArrival(int block, int64_t elements);

  const Host& host_;
  const std::shared_ptr<TrainerMemory> memory_;
  update::Contribution contribution_;
  std::vector<Arrival> arrivals_;
  std::vector<int> changed_;
  std::vector<int> assigned_;
  wire::BeginStep::Purpose purpose_ = wire::BeginStep::UPDATE;
  int64_t preview_ = 0;
  std::optional<int64_t> collectives_;
  wire::SharedBuffer ready_ids_;
  std::vector<bool> has_scalar_;
  size_t missing_scalars_ = 0;
  bool counts_samples_ = true;  // Or else the step's samples are only a weight.
  bool is_closed_ = false;
  int64_t shared_bytes_ = 0;
};

}  // namespace blockmap::server
