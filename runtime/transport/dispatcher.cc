#include "runtime/transport/dispatcher.h"

#include <algorithm>

#include "runtime/transport/socket_link.h"

namespace blockmap::transport {
namespace {

// The lock is held for microseconds, which is less than it takes to sleep and be woken.
constexpr int kLockAttempts = 200;
// After so many, a thread goes back to its links.
constexpr int kMaxTasksInARow = 4;
// A thread writes so much itself, and wakes the links' own threads for the rest. Each system call
// counts for the other number.
constexpr int64_t kMaxOwnWriteBytes = int64_t{1} << 20;
constexpr int64_t kMinCostOfWriteBytes = int64_t{32} << 10;

}  // namespace

std::unique_lock<std::mutex> Dispatcher::Lock() {
  for (int attempt = 0; attempt < kLockAttempts; ++attempt) {
    if (mutex_.try_lock()) return {mutex_, std::adopt_lock};
  }
  return std::unique_lock(mutex_);
}

size_t Dispatcher::ChooseOwnWrites(Links& links) {
  int64_t budget = kMaxOwnWriteBytes;
  size_t count = 0;
  const auto take = [&](size_t index) {
    budget -= std::max(links[index]->unsent_bytes(), kMinCostOfWriteBytes);
    std::swap(links[count++], links[index]);
  };
  for (size_t index = 0; index < links.size(); ++index) {
    if (links[index]->is_on_own_thread()) take(index);
  }
  for (size_t index = count; index < links.size(); ++index) {
    if (links[index]->unsent_bytes() <= budget && links[index]->TryLend()) take(index);
  }
  return count;
}

connection::Task* Dispatcher::RunEvent(absl::FunctionRef<bool()> event, bool may_keep_task) {
  std::unique_lock lock = Lock();
  node_.SetTime(std::chrono::steady_clock::now() - start_);
  const bool starts_tasks = event();
  node_.Settle();
  Tasks tasks;
  while (connection::Task* task = starts_tasks ? node_.TakeTask() : nullptr) tasks.push_back(task);
  Links to_write = std::exchange(to_write_, {});
  const Links to_close = std::exchange(to_close_, {});
  const size_t own_writes = ChooseOwnWrites(to_write);
  const bool ends_wait = condition_ != nullptr && (*condition_)();
  if (ends_wait) condition_ = nullptr;
  lock.unlock();

  if (ends_wait) condition_holds_.notify_one();
  connection::Task* const kept = HandOut(tasks, may_keep_task);
  for (size_t index = own_writes; index < to_write.size(); ++index) to_write[index]->WriteSoon();
  for (size_t index = 0; index < own_writes; ++index) to_write[index]->Write();
  for (const std::shared_ptr<SocketLink>& link : to_close) link->EndSoon();
  return kept;
}

connection::Task* Dispatcher::HandOut(const Tasks& tasks, bool may_keep_task) {
  connection::Task* kept = nullptr;
  for (connection::Task* task : tasks) {
    if (may_keep_task && kept == nullptr && !task->is_long()) {
      kept = task;
      continue;
    }
    asio::post(task->is_long() ? threads_.worker() : threads_.NextIo(), [this, task] {
      task->Run();
      Call([task] { task->Finish(); });
    });
  }
  return kept;
}

void Dispatcher::CallInBatch(absl::FunctionRef<bool()> event) {
  connection::Task* task = RunEvent(event, true);
  for (int count = 1; task != nullptr; ++count) {
    task->Run();
    const auto finish = [task] {
      task->Finish();
      return true;
    };
    task = RunEvent(finish, count < kMaxTasksInARow);
  }
}

void Dispatcher::Call(absl::FunctionRef<void()> event) {
  CallInBatch([event] {
    event();
    return true;
  });
}

void Dispatcher::CallBriefly(absl::FunctionRef<void()> call) {
  std::unique_lock lock = Lock();
  call();
  if (!node_.has_unflushed()) return;
  lock.unlock();
  Call([] {});
}

bool Dispatcher::WaitFor(std::optional<std::chrono::milliseconds> timeout,
                         absl::FunctionRef<bool()> condition) {
  std::unique_lock lock = Lock();
  const auto holds_or_is_watched = [&] {
    condition_ = condition() ? nullptr : &condition;
    return condition_ == nullptr;
  };
  if (timeout) {
    condition_holds_.wait_for(lock, *timeout, holds_or_is_watched);
  } else {
    condition_holds_.wait(lock, holds_or_is_watched);
  }
  return std::exchange(condition_, nullptr) == nullptr;
}

}  // namespace blockmap::transport
