// What trainers do to the store between steps: read and write ranges, and read, write and drop the
// keys of hashed tables.
#pragma once

#include <functional>
#include <vector>

#include "runtime/server/store_scheduler.h"
#include "runtime/server/trainer_table.h"

namespace blockmap::server {

class StoreRequests {
 public:
  // Both must outlive it.
  StoreRequests(const Host& host, StoreScheduler& scheduler) : host_(host), scheduler_(scheduler) {}

  static bool IsRead(const wire::Control& message);
  // The most that may be attached to it, or 0 if it is not a write.
  static int64_t MaxWrittenBytes(const wire::Control& message);

  absl::Status Take(TrainerSlot& slot, const Envelope& envelope);
  // Writes wait for this call, which must come while no step or save is using the blocks.
  void StartWrites();

 private:
  struct Answer {
    absl::Status fault;  // The trainer's.
    wire::SharedBuffer bytes;
    int64_t next_shard = 0;
  };
  // It runs without the lock. A failure that it returns is the pserver's own.
  using Work = std::function<absl::Status(Answer& answer)>;

  absl::StatusOr<Work> WorkFor(const Envelope& envelope) const;
  absl::StatusOr<Work> ReadRange(const wire::Control& message) const;
  absl::StatusOr<Work> WriteRange(const Envelope& envelope) const;
  absl::StatusOr<Work> ReadKeys(const wire::Control& message) const;
  absl::StatusOr<Work> WriteKeys(const Envelope& envelope) const;
  absl::StatusOr<Work> RetainKeys(const Envelope& envelope) const;
  update::HashedBlock* FindTable(int64_t block_id) const;

  const Host& host_;
  StoreScheduler& scheduler_;
  std::vector<std::function<void()>> held_writes_;
};

}  // namespace blockmap::server
