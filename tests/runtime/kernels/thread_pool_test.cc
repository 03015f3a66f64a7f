#include "runtime/kernels/thread_pool.h"

#include <gmock/gmock.h>

#include <latch>
#include <new>
#include <set>

namespace blockmap::test {
namespace {

using kernels::ThreadPool;

constexpr int64_t kCostlyLoop = 100 * ThreadPool::kMinCostPerThread;

TEST(ThreadPool, RangesCoverEachIndexOnce) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (const int64_t count : {0, 1, 2, 399, 400, 401, 10'007}) {
      std::vector<int> visits(count);
      pool.ParallelForRanges(count, kCostlyLoop, [&](int64_t begin, int64_t end, int /*thread*/) {
        for (int64_t i = begin; i < end; ++i) ++visits[i];
      });
      EXPECT_THAT(visits, ::testing::Each(1)) << threads << " threads, " << count << " items";
    }
    EXPECT_EQ(pool.parallel_loops(), threads == 1 ? 0 : 5);
  }
}

// No call returns until all have begun, so each must be on a thread of its own.
TEST(ThreadPool, TheCostDecidesHowManyThreadsRunAndEachHasItsOwnNumber) {
  ThreadPool pool(5);
  for (const int threads : {5, 2, 4}) {
    std::latch all_began(threads);
    std::vector<int> numbers(threads);
    pool.ParallelFor(threads, threads * ThreadPool::kMinCostPerThread, [&](int64_t i, int thread) {
      numbers[i] = thread;
      all_began.arrive_and_wait();
    });
    const std::set<int> distinct(numbers.begin(), numbers.end());
    EXPECT_EQ(std::ssize(distinct), threads);
    EXPECT_EQ(*distinct.begin(), 0);
    EXPECT_EQ(*distinct.rbegin(), threads - 1);
  }
}

TEST(ThreadPool, ACheapLoopWakesNoHelper) {
  ThreadPool pool(5);
  std::vector<std::thread::id> ran_on(100);
  pool.ParallelFor(100, 2 * ThreadPool::kMinCostPerThread - 1,
                   [&](int64_t i, int /*thread*/) { ran_on[i] = std::this_thread::get_id(); });
  EXPECT_THAT(ran_on, ::testing::Each(std::this_thread::get_id()));
  EXPECT_EQ(pool.parallel_loops(), 0);
}

TEST(ThreadPool, ACallerThatFindsTheHelpersBusyRunsItsLoopItself) {
  ThreadPool pool(3);
  std::latch first_began(2);
  std::latch second_ended(1);
  std::thread first([&] {
    pool.ParallelFor(2, kCostlyLoop, [&](int64_t /*index*/, int /*thread*/) {
      first_began.count_down();
      second_ended.wait();
    });
  });
  first_began.wait();
  std::vector<std::thread::id> ran_on(100);
  pool.ParallelFor(100, kCostlyLoop,
                   [&](int64_t i, int /*thread*/) { ran_on[i] = std::this_thread::get_id(); });
  second_ended.count_down();
  first.join();
  EXPECT_THAT(ran_on, ::testing::Each(std::this_thread::get_id()));
  EXPECT_EQ(pool.parallel_loops(), 1);
}

TEST(ThreadPool, ManyCallersEachGetTheirWholeLoop) {
  constexpr int kLoops = 500;
  ThreadPool pool(3);
  std::vector<std::vector<int>> visits(4, std::vector<int>(50));
  std::vector<std::thread> callers;
  callers.reserve(visits.size());
  for (std::vector<int>& own : visits) {
    callers.emplace_back([&] {
      for (int loop = 0; loop < kLoops; ++loop) {
        pool.ParallelFor(std::ssize(own), kCostlyLoop, [&](int64_t i, int) { ++own[i]; });
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_THAT(visits, ::testing::Each(::testing::Each(kLoops)));
  EXPECT_GT(pool.parallel_loops(), 0);
}

TEST(ThreadPool, RunningOutOfMemoryOnAHelperReachesTheCaller) {
  ThreadPool pool(2);
  std::latch both_began(2);
  const auto fail_on_helper = [&](int64_t /*index*/, int thread) {
    both_began.arrive_and_wait();
    if (thread == 1) throw std::bad_alloc();
  };
  EXPECT_THROW(pool.ParallelFor(2, kCostlyLoop, fail_on_helper), std::bad_alloc);
  EXPECT_NO_THROW(pool.ParallelFor(2, kCostlyLoop, [](int64_t, int) {}));
  EXPECT_EQ(pool.parallel_loops(), 2);
}

}  // namespace
}  // namespace blockmap::test
