// Whole steps and lookups give the same bits on any number of threads, whichever threads call them.
#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "base/hash.h"
#include "runtime/update/round.h"
#include "tests/runtime/store/ascending_codes.h"
#include "tests/support/models.h"
#include "tests/support/plans.h"
#include "tests/support/table_options.h"

namespace blockmap::test {
namespace {

TEST(RowUnion, IsTheSetUnionOnAnyNumberOfThreads) {
  // Each list has the ids below its first number, and one in as many as its second.
  using Lists = std::vector<std::pair<int64_t, int>>;
  const std::vector<Lists> cases = {
      {{200'000, 1}, {200'000, 1}},
      {{0, 1}, {400'000, 2}},
      {{1'000, 1}, {300'000, 3}, {900'000, 40}},
      {{100'000, 3}, {100'000, 5}, {0, 1}, {50'000, 2}, {1, 1}, {200'000, 9}, {100'000, 4}}};
  for (const int threads : {1, 2, 5}) {
    kernels::ThreadPool pool(threads);
    update::RowUnion row_union;
    std::vector<int64_t> found;
    for (const Lists& each : cases) {
      std::vector<std::vector<int64_t>> lists;
      std::vector<kernels::Source> sources;
      std::vector<int64_t> expected;
      for (const std::pair<int64_t, int>& list : each) {
        const std::vector<int64_t>& ids =
            lists.emplace_back(AscendingIds(lists.size(), list.first, list.second));
        sources.push_back({.rows = ids.data(), .row_count = std::ssize(ids)});
        const std::vector<int64_t> earlier = std::exchange(expected, {});
        std::ranges::set_union(earlier, ids, std::back_inserter(expected));
      }
      row_union.Find(sources, pool, found);
      EXPECT_TRUE(found == expected) << threads << " threads, " << each.size() << " lists";
    }
    EXPECT_EQ(pool.parallel_loops(), threads == 1 ? 0 : std::ssize(cases));
  }
}

constexpr int64_t kThreadedRows = 300'000;
constexpr int64_t kThreadedWidth = 4;
constexpr int kThreadedTrainers = 3;

// One pserver with one table, which is hashed or not as the plan says.
class ThreadedShard {
 public:
  ThreadedShard(const Plan& plan, int threads)
      : device_(kernels::MakeCpuDevice(threads)),
        shard_(update::Shard::Create(plan.map, 0, plan.pservers[0].main,
                                     {.seed = 3, .startup = &plan.pservers[0].startup}, *device_)
                   .value()),
        round_(*shard_, int64_t{1} << 18),
        gradients_(kThreadedRows * kThreadedWidth) {
    CHECK(shard_->Initialize(plan.pservers[0].startup, nullptr).ok());
    CHECK(shard_->MoveToDevice().ok());
    for (size_t i = 0; i < gradients_.size(); ++i) {
      gradients_[i] = static_cast<float>(RandomFraction(0, i) - 0.5);
    }
  }

  int64_t parallel_loops() const { return device_->pool().parallel_loops(); }

  // Each call of Work is on a new thread.
  void TakeStep(int step) {
    std::vector<std::vector<int64_t>> ids(kThreadedTrainers);
    std::vector<update::Contribution> parts(kThreadedTrainers);
    std::vector<const update::Contribution*> pointers;
    for (int rank = 0; rank < kThreadedTrainers; ++rank) {
      ids[rank] = Ids(step * kThreadedTrainers + rank, 7);
      parts[rank] = {
          .rank = rank,
          .step = step,
          .samples = 1 + rank,
          .rate = std::nan(""),
          .closed = true,
          .gradients = {{gradients_.data() + rank, ids[rank].data(), std::ssize(ids[rank])}},
          .arrived_elements = {shard_->arena().blocks[0].block->size_elements}};
      pointers.push_back(&parts[rank]);
    }
    round_.Begin(pointers);
    while (round_.HasWork()) {
      std::thread([&] { CHECK(round_.Work([](int, int64_t, int64_t) {}).ok()); }).join();
    }
    ASSERT_EQ(round_.state(), update::Round::State::kIdle);
  }

  // Several threads read the whole table at once. Returns the hash of what they all get.
  uint64_t ReadAtOnce() const {
    const std::vector<int64_t> ids = Ids(0, 1);
    std::vector<std::string> rows(3, std::string(ids.size() * kThreadedWidth * sizeof(float), 0));
    std::string copy = rows[0];
    std::vector<std::thread> readers;
    readers.reserve(rows.size());
    for (std::string& own : rows) {
      readers.emplace_back(
          [&] { shard_->GatherRows(0, ids, reinterpret_cast<std::byte*>(own.data())); });
    }
    if (!is_hashed()) shard_->Read(shard_->values(0), reinterpret_cast<std::byte*>(copy.data()));
    for (std::thread& reader : readers) reader.join();
    for (const std::string& own : rows) EXPECT_TRUE(own == (is_hashed() ? rows[0] : copy));
    return StableHash(rows[0]);
  }

 private:
  bool is_hashed() const { return shard_->hashed(0) != nullptr; }
  std::vector<int64_t> Ids(uint64_t seed, int one_in) const {
    return (is_hashed() ? AscendingCodes : AscendingIds)(seed, kThreadedRows, one_in);
  }

  const std::unique_ptr<kernels::Device> device_;
  const std::unique_ptr<update::Shard> shard_;
  update::Round round_;
  std::vector<float> gradients_;
};

void ExpectSameStepsOnAnyThreads(const std::string& table_settings) {
  // Clipping by the global norm adds a sum and a second stage.
  const ModelSpec spec = {
      {{.name = "t", .shape = {kThreadedRows, kThreadedWidth}, .is_table = true}},
      Clip::kByGlobalNorm};
  const Plan plan =
      VerifiedPlan(ModelPrograms(spec),
                   TableOptions(table_settings, {.trainers = kThreadedTrainers}).get())
          .value();
  std::vector<uint64_t> on_one_thread;
  for (const int threads : {1, 2, 5}) {
    SCOPED_TRACE(absl::StrCat(threads, " threads"));
    ThreadedShard shard(plan, threads);
    std::vector<uint64_t> tables = {shard.ReadAtOnce()};
    EXPECT_EQ(shard.parallel_loops() > 0, threads > 1);
    for (int step = 1; step <= 5; ++step) {
      const int64_t before = shard.parallel_loops();
      shard.TakeStep(step);
      // The union of the rows, and each stage's kernel.
      EXPECT_GE(shard.parallel_loops() - before, threads > 1 ? 3 : 0);
      tables.push_back(shard.ReadAtOnce());
    }
    EXPECT_NE(tables.front(), tables.back());
    if (threads == 1) on_one_thread = tables;
    EXPECT_EQ(tables, on_one_thread);
  }
}

TEST(ShardThreads, APlainTableHasTheSameBits) {
  ExpectSameStepsOnAnyThreads(R"("optimizer": "adagrad")");
}

TEST(ShardThreads, AHashedTableWithAdmissionAndEvictionHasTheSameBits) {
  ExpectSameStepsOnAnyThreads(R"("hashed": true, "optimizer": "rowwise_adagrad",
      "initializer": ["uniform", -1, 1], "admit_after": 2, "evict_after": 3,
      "max_memory": "8MiB", "when_full": "evict")");
}

}  // namespace
}  // namespace blockmap::test
