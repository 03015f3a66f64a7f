// Where one trainer's process has its dense gradients on a pserver: in its own shared memory, or in
// a copy that its link fills. A later process of the same rank gets another, since the earlier
// one's link may still be reading or writing this.
#pragma once

#include <memory>
#include <vector>

#include "runtime/server/host.h"

namespace blockmap::server {

class TrainerMemory {
 public:
  // `descriptor` is the trainer's memory, or -1. `host` must outlive the result.
  static absl::StatusOr<std::shared_ptr<TrainerMemory>> Create(const Host& host, int descriptor);

  bool is_shared() const { return is_shared_; }
  std::byte* GradientOf(const OwnedBlock& owned) const;
  // Where an async trainer's copy of the values goes, or a preview's combined gradient. Over a link
  // the copy takes the place of the gradient, which has been used by then.
  std::byte* AnswerFor(const OwnedBlock& owned) const;
  // The rows that a frame says are in the shared memory.
  absl::StatusOr<std::byte*> SharedRows(const OwnedBlock& owned, const wire::Header& header) const;

  // Speeds up a device's reading of the gradients. Only the update may call it.
  void PinOnce();
  bool is_pinned() const { return is_pinned_; }

 private:
  TrainerMemory(const Host& host, bool is_shared) : host_(host), is_shared_(is_shared) {}

  const Host& host_;
  const bool is_shared_;
  Mapping mapping_;
  bool is_pinned_ = false;
  std::vector<std::shared_ptr<void>> pins_;
};

// Of a row as the frame has it.
int64_t RowBytesIn(const wire::Header& header, const OwnedBlock& owned);

// Whether a trainer's ids ascend, and are the block's.
absl::Status CheckRows(std::span<const int64_t> rows, const OwnedBlock& owned);

}  // namespace blockmap::server
