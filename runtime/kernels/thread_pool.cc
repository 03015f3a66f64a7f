#include "runtime/kernels/thread_pool.h"

#include <utility>

#include "absl/cleanup/cleanup.h"

namespace blockmap::kernels {

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  loop_posted_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

bool ThreadPool::TryRunWithHelpers(const Loop& loop, int helpers) {
  if (is_busy_.exchange(true, std::memory_order_acquire)) return false;
  const absl::Cleanup release = [this] { is_busy_.store(false, std::memory_order_release); };
  ++parallel_loops_;
  while (std::ssize(helpers_) < helpers) helpers_.emplace_back([this] { RunHelper(); });
  loop_ = loop;
  next_index_ = 0;
  {
    const std::lock_guard lock(mutex_);
    open_slots_ = helpers;
  }
  for (int i = 0; i < helpers; ++i) loop_posted_.notify_one();
  RunIterations(0);

  std::exception_ptr exception;
  {
    std::unique_lock lock(mutex_);
    // A helper that has not woken yet would find nothing to do, so the caller does not wait for it.
    open_slots_ = 0;
    helpers_done_.wait(lock, [&] { return running_helpers_ == 0; });
    exception = std::exchange(exception_, nullptr);
  }
  if (exception) std::rethrow_exception(exception);
  return true;
}

void ThreadPool::RunHelper() {
  std::unique_lock lock(mutex_);
  while (true) {
    loop_posted_.wait(lock, [&] { return is_stopping_ || open_slots_ > 0; });
    if (is_stopping_) return;
    const int thread = open_slots_--;
    ++running_helpers_;
    lock.unlock();
    RunIterations(thread);
    lock.lock();
    if (--running_helpers_ == 0) helpers_done_.notify_one();
  }
}

void ThreadPool::RunIterations(int thread) {
  const Loop loop = loop_;
  try {
    for (int64_t index = next_index_++; index < loop.count; index = next_index_++) {
      loop.call(loop.body, index, thread);
    }
  } catch (...) {
    next_index_ = loop.count;
    const std::lock_guard lock(mutex_);
    exception_ = std::current_exception();
  }
}

}  // namespace blockmap::kernels
