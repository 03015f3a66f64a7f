#include "runtime/server/store_scheduler.h"

#include "runtime/job/background.h"

namespace blockmap::server {

class StoreScheduler::FunctionTask final : public StoreTask {
 public:
  FunctionTask(StoreScheduler& scheduler, Access access, std::function<absl::Status()> work,
               std::function<void(const absl::Status&)> then)
      : StoreTask(scheduler, access), work_(std::move(work)), then_(std::move(then)) {}

  void Run() override { result_ = Catching(work_); }
  bool is_long() const override { return true; }

 private:
  void OnFinish() override {
    then_(result_);
    scheduler_.owned_.remove_if([this](const auto& each) { return each.get() == this; });
  }

  const std::function<absl::Status()> work_;
  const std::function<void(const absl::Status&)> then_;
  absl::Status result_;
};

void StoreTask::Finish() {
  is_pending_ = false;
  scheduler_.Release(*this);
  OnFinish();
}

void StoreScheduler::Submit(StoreTask& task) {
  task.is_pending_ = true;
  if (task.access_ == StoreTask::Access::kWrite) ++pending_writes_;
  queue_.push_back(&task);
}

void StoreScheduler::Submit(StoreTask::Access access, std::function<absl::Status()> work,
                            std::function<void(const absl::Status&)> then) {
  Submit(*owned_.emplace_back(
      std::make_unique<FunctionTask>(*this, access, std::move(work), std::move(then))));
}

StoreTask* StoreScheduler::Take() {
  if (next_ == queue_.size() || is_writing_) return nullptr;
  StoreTask* const task = queue_[next_];
  if (task->access_ == StoreTask::Access::kRead) {
    ++readers_;
  } else if (readers_ == 0) {
    is_writing_ = true;
  } else {
    return nullptr;
  }
  if (2 * ++next_ >= queue_.size()) {
    queue_.erase(queue_.begin(), queue_.begin() + static_cast<ptrdiff_t>(std::exchange(next_, 0)));
  }
  task->OnStart();
  return task;
}

void StoreScheduler::Release(const StoreTask& task) {
  if (task.access_ == StoreTask::Access::kRead) {
    --readers_;
  } else {
    is_writing_ = false;
    --pending_writes_;
  }
}

}  // namespace blockmap::server
