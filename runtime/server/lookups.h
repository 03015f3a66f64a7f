// Answers trainers' requests for rows. Each is a task that reads, so many run at once, mostly on
// the threads that have received them.
#pragma once

#include <deque>
#include <vector>

#include "runtime/server/store_scheduler.h"
#include "runtime/server/trainer_table.h"

namespace blockmap::server {

class Lookups {
 public:
  // Both must outlive it.
  Lookups(const Host& host, StoreScheduler& scheduler)
      : host_(host), scheduler_(scheduler), arriving_ids_(host.map().trainers) {}

  // First the one, and the other once the ids have come.
  absl::StatusOr<wire::Destination> Place(const TrainerSlot& slot, int block,
                                          const wire::Header& header);
  absl::Status Start(TrainerSlot& slot, int block, const wire::Header& header);

 private:
  // Some tens of milliseconds of work.
  static constexpr int64_t kMaxShortAnswerBytes = int64_t{64} << 20;

  class Lookup final : public StoreTask {
   public:
    explicit Lookup(Lookups& owner) : StoreTask(owner.scheduler_, Access::kRead), owner_(owner) {}

    void Run() override;
    bool is_long() const override { return answer_bytes() > kMaxShortAnswerBytes; }

    TrainerSlot* slot = nullptr;
    std::shared_ptr<TrainerMemory> memory;
    int block = 0;
    wire::Header request;
    wire::SharedBuffer ids;
    std::byte* out = nullptr;  // Null until it starts, unless the rows go to shared memory.
    bool is_profiled = false;

   private:
    void OnStart() override;
    void OnFinish() override;
    int64_t answer_bytes() const { return request.size * owner_.host_.blocks()[block].row_bytes(); }

    Lookups& owner_;
    wire::SharedBuffer rows_;
    absl::Status fault_;
    absl::Status device_status_;
  };

  const Host& host_;
  StoreScheduler& scheduler_;
  std::vector<wire::SharedBuffer> arriving_ids_;  // By rank.
  std::deque<Lookup> all_;
  std::vector<Lookup*> free_;
};

}  // namespace blockmap::server
