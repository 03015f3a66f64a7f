// A program of its own, since it replaces operator new. It counts what a client and a pserver
// allocate in steady steps over shared memory, where no library has a part in a step.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "runtime/kernels/thread_pool.h"
#include "tests/support/models.h"
#include "tests/support/served_plan.h"

namespace {

std::atomic<int64_t> allocations = 0;

}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes == 0 ? 1 : bytes)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace blockmap::test {
namespace {

absl::Status TakeStep(Client& client, std::span<const int64_t> ids, std::span<std::byte> rows) {
  const int table = *client.Find("t");
  absl::Status status = client.BeginStep(1);
  status.Update(client.PullRows(table, ids, rows));
  status.Update(client.Wait());
  for (int variable = 0; variable < std::ssize(client.map().variables); ++variable) {
    status.Update(variable == table ? client.PushRows(table, ids, rows) : client.Push(variable));
  }
  status.Update(client.Pull());
  status.Update(client.Wait());
  return status;
}

TEST(Allocations, ASteadyStepHasNone) {
  const ModelSpec spec = {.parameters = {{"w", {1000, 1000}, "adam"},
                                         {.name = "v", .shape = {100, 100}, .decays = true},
                                         {.name = "t", .shape = {10'000, 4}, .is_table = true}},
                          .clip = Clip::kByGlobalNorm,
                          .scheduled = true};
  ServedPlan plan(ModelPrograms(spec), {.pservers = "2"}, Transport::kAuto,
                  {.threads = 2, .log_every = 1'000'000});
  const std::unique_ptr<Client> client = plan.Connect();
  const std::vector<int64_t> ids = {9'999, 3, 5'000, 3};
  std::vector<std::byte> rows(ids.size() * 4 * sizeof(float));
  // Buffers grow until a step has met its widest interleaving. An
  // allocation in every step, or in every few, would leave no such run.
  constexpr int kQuietSteps = 20;
  int quiet_steps = 0;
  for (int step = 0; step < 1000 && quiet_steps < kQuietSteps; ++step) {
    const int64_t before = allocations;
    ASSERT_TRUE(TakeStep(*client, ids, rows).ok());
    quiet_steps = allocations == before ? quiet_steps + 1 : 0;
  }
  EXPECT_EQ(quiet_steps, kQuietSteps);
  EXPECT_GT(allocations, 0) << "operator new is not this file's";
  EXPECT_TRUE(client->Close().ok());
}

TEST(Allocations, AParallelLoopHasNoneOnceItsHelpersRun) {
  kernels::ThreadPool pool(3);
  const auto run_loop = [&] {
    pool.ParallelForRanges(1000, 3 * kernels::ThreadPool::kMinCostPerThread,
                           [](int64_t /*begin*/, int64_t /*end*/, int /*thread*/) {});
  };
  run_loop();
  const int64_t before = allocations;
  for (int loop = 0; loop < 100; ++loop) run_loop();
  EXPECT_EQ(allocations, before);
  EXPECT_EQ(pool.parallel_loops(), 101);
}

}  // namespace
}  // namespace blockmap::test
