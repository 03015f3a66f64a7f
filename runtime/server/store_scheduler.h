// Decides which tasks may use a pserver's blocks at the same time, so that none needs a lock: any
// number that read, or one that writes.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "absl/status/status.h"
#include "runtime/connection/handler.h"

namespace blockmap::server {

class StoreScheduler;

class StoreTask : public connection::Task {
 public:
  enum class Access { kRead, kWrite };

  StoreTask(StoreScheduler& scheduler, Access access) : scheduler_(scheduler), access_(access) {}

  void Finish() final;
  // From Submit until it has finished.
  bool is_pending() const { return is_pending_; }

 protected:
  // Within the event that starts it.
  virtual void OnStart() {}
  // Within the event that finishes it.
  virtual void OnFinish() = 0;

 private:
  friend class StoreScheduler;

  StoreScheduler& scheduler_;
  const Access access_;
  bool is_pending_ = false;
};

class StoreScheduler {
 public:
  // Tasks start in the order of these calls.
  void Submit(StoreTask& task);
  // For what is too rare to keep a task for. `then` gets the result of `work`, within an event.
  void Submit(StoreTask::Access access, std::function<absl::Status()> work,
              std::function<void(const absl::Status&)> then);

  // Null if none can start now.
  StoreTask* Take();
  bool is_idle() const { return next_ == queue_.size() && readers_ == 0 && !is_writing_; }
  bool has_writes() const { return pending_writes_ > 0; }

 private:
  friend class StoreTask;
  class FunctionTask;

  void Release(const StoreTask& task);

  std::vector<StoreTask*> queue_;
  size_t next_ = 0;
  int readers_ = 0;
  bool is_writing_ = false;
  int pending_writes_ = 0;
  std::list<std::unique_ptr<StoreTask>> owned_;
};

}  // namespace blockmap::server
