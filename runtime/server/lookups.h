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
      : host_(host),
        scheduler_(scheduler),
        arriving_ids_(host.map().trainers),
        unanswered_(host.map().trainers) {}

  // First the one, and the other once the ids have come.
  absl::StatusOr<wire::Destination> Place(const TrainerSlot& slot, int block,
                                          const wire::Header& header);
  absl::Status Start(TrainerSlot& slot, int block, const wire::Header& header);
  // A lookup that follows the end of its trainer's step is a prefetch, and is held until that step
  // has been applied. So it reads what it would if the trainer had waited, a round trip sooner.
  void StartHeld();

 private:
  // Some tens of milliseconds of work.
  static constexpr int64_t kMaxShortAnswerBytes = int64_t{64} << 20;
  // Less than this is not worth a write of its own, while the trainer awaits more.
  static constexpr int64_t kMinFlushedBytes = int64_t{256} << 10;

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
    int64_t answer_bytes() const {
      return request.size * RowBytesIn(request, owner_.host_.blocks()[block]);
    }

    Lookups& owner_;
    wire::SharedBuffer rows_;
    wire::Buffer exact_rows_;  // If they are to travel in 16 bits.
    absl::Status fault_;
    absl::Status device_status_;
  };

  const Host& host_;
  StoreScheduler& scheduler_;
  std::vector<wire::SharedBuffer> arriving_ids_;  // By rank.
  std::vector<int> unanswered_;                   // Likewise.
  std::deque<Lookup> all_;
  std::vector<Lookup*> free_;
  std::vector<Lookup*> held_;
};

}  // namespace blockmap::server
