// Spreads loops over the calling thread and a few helper threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace blockmap::kernels {

// Any number of threads may start loops at once. The helpers work on one loop at a time, and a
// caller that finds them busy runs its whole loop itself. Helpers are started when a loop first
// needs them, and after that a loop allocates nothing. No lock is held while a loop's body runs.
//
// A loop's `cost` is a rough estimate of the nanoseconds that it would take on one thread. It only
// decides how many helpers are woken, so no result may depend on it.
class ThreadPool {
 public:
  // Each thread of a loop gets at least this much work, since waking a helper takes time too.
  static constexpr int64_t kMinCostPerThread = int64_t{1} << 18;
  // How much work a thread should take at a time, so that all threads finish close together.
  static constexpr int64_t kChunkCost = kMinCostPerThread / 4;

  // The calling thread counts as one of the `threads`.
  explicit ThreadPool(int threads) : max_threads_(std::max(threads, 1)) {}
  ~ThreadPool();

  // The most threads that a loop of this cost runs on.
  int ThreadsFor(int64_t cost) const {
    return static_cast<int>(std::clamp<int64_t>(cost / kMinCostPerThread, 1, max_threads_));
  }

  // Calls body(index, thread) for each index below `count`, in any order, and returns when all
  // calls have. `thread` is below ThreadsFor(cost) and differs between the threads of this loop, so
  // it can pick scratch memory. If a call throws, as it may when memory runs out, this throws too.
  template <typename Body>
  void ParallelFor(int64_t count, int64_t cost, const Body& body) {
    if (const int64_t helpers = std::min<int64_t>(ThreadsFor(cost), count) - 1; helpers > 0) {
      const auto call = [](const void* erased, int64_t index, int thread) {
        (*static_cast<const Body*>(erased))(index, thread);
      };
      if (TryRunWithHelpers({call, &body, count}, static_cast<int>(helpers))) return;
    }
    for (int64_t index = 0; index < count; ++index) body(index, 0);
  }

  // Like ParallelFor, for many small items of about equal cost. It calls body(begin, end, thread)
  // for ranges that together cover each index once.
  template <typename Body>
  void ParallelForRanges(int64_t count, int64_t cost, const Body& body) {
    const int64_t ranges = std::min(count, ThreadsFor(cost) == 1 ? 1 : cost / kChunkCost);
    ParallelFor(ranges, cost, [&](int64_t range, int thread) {
      body(count * range / ranges, count * (range + 1) / ranges, thread);
    });
  }

  // How many loops have woken helpers so far.
  int64_t parallel_loops() const { return parallel_loops_; }

 private:
  struct Loop {
    void (*call)(const void* body, int64_t index, int thread) = nullptr;
    const void* body = nullptr;
    int64_t count = 0;
  };

  // Returns false, having run nothing, if another loop has the helpers.
  bool TryRunWithHelpers(const Loop& loop, int helpers);
  void RunHelper();
  void RunIterations(int thread);

  const int max_threads_;
  std::atomic<int64_t> parallel_loops_ = 0;

  // Only the caller that has set `is_busy_` may change `helpers_` and `loop_`.
  std::atomic<bool> is_busy_ = false;
  std::vector<std::thread> helpers_;
  Loop loop_;
  std::atomic<int64_t> next_index_ = 0;

  std::mutex mutex_;  // Guards all below.
  std::condition_variable loop_posted_;
  std::condition_variable helpers_done_;
  int open_slots_ = 0;  // How many more helpers may join the loop.
  int running_helpers_ = 0;
  std::exception_ptr exception_;
  bool is_stopping_ = false;
};

}  // namespace blockmap::kernels
