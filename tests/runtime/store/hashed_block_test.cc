// A hashed block gives the same bits on any number of threads.
#include "runtime/store/hashed_block.h"

#include <gmock/gmock.h>

#include "base/hash.h"
#include "base/log.h"
#include "base/status.h"
#include "tests/runtime/store/ascending_codes.h"

namespace blockmap::test {
namespace {

constexpr int64_t kBlockWidth = 3;
constexpr int64_t kBlockKeys = 400'000;
constexpr int64_t kBlockKeyBytes = 48;
constexpr int kBlockSteps = 10;

template <typename T>
uint64_t HashOfItems(const std::vector<T>& items) {
  return StableHash({reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T)});
}

// A whole table in one block. Its rows start at random, and a second column counts their updates.
class ThreadedBlock {
 public:
  ThreadedBlock(const Hashing& rules, int threads) : pool_(threads) {
    table_.name = "t";
    table_.dtype = "float32";
    table_.hashing = rules;
    range_.size_elements = Hashing::kShards * kBlockWidth;
    std::vector<update::KeyColumn> columns;
    columns.push_back(
        update::KeyColumn::Create("t", kBlockWidth, false, {.type = "uniform_random"}, 7).value());
    columns.push_back(
        update::KeyColumn::Create("t.count", 1, false, {.type = "fill_constant"}, 7).value());
    block_.emplace(owned_, std::move(columns), pool_, update::HashedOptions{.seed = 7});
  }

  update::HashedBlock& block() { return *block_; }

  // Returns whether `call` woke helpers.
  template <typename Call>
  bool IsParallel(const Call& call) {
    const int64_t before = pool_.parallel_loops();
    call();
    return pool_.parallel_loops() > before;
  }

  // Two keys in one row, or a row that is not initialized again, would change the values.
  void Update(const std::vector<int64_t>& rows) {
    for (const int64_t row : rows) {
      auto* const values = reinterpret_cast<float*>(block_->columns()[0].Row(row));
      auto* const count = reinterpret_cast<float*>(block_->columns()[1].Row(row));
      values[0] += values[2] * ++*count;
    }
  }

  // The bytes of all shards, as a checkpoint has them.
  std::vector<std::byte> Checkpoint() {
    std::vector<std::byte> bytes;
    for (int64_t shard = 0; shard < Hashing::kShards; ++shard) {
      const checkpoint::KeyCounts counts = block_->Count(shard);
      const size_t start = bytes.size();
      bytes.resize(start + checkpoint::KeyShard::Bytes(counts, (kBlockWidth + 1) * sizeof(float)));
      block_->Save(shard, {bytes.data() + start, counts});
    }
    return bytes;
  }

 private:
  kernels::ThreadPool pool_;
  Variable table_;
  Block range_;
  OwnedBlock owned_ = {&table_, &range_, 0, sizeof(float), kBlockWidth};
  std::optional<update::HashedBlock> block_;
};

struct BlockHistory {
  std::vector<uint64_t> lookups;  // A hash for each step.
  uint64_t checkpoint = 0;
  checkpoint::KeyCounts counts;
  int64_t max_row = 0;
  absl::Status shortage;
  int parallel_gathers = 0;
  int parallel_touches = 0;
  int parallel_step_ends = 0;
};

BlockHistory RunBlockSteps(const Hashing& rules, int threads) {
  ThreadedBlock threaded(rules, threads);
  update::HashedBlock& block = threaded.block();
  BlockHistory history;
  std::vector<int64_t> rows;
  for (int step = 0; step < kBlockSteps && block.shortage().ok(); ++step) {
    const std::vector<int64_t> codes = AscendingCodes(step, kBlockKeys, 4);
    std::vector<std::byte> values(codes.size() * kBlockWidth * sizeof(float));
    history.parallel_gathers += threaded.IsParallel([&] { block.Gather(codes, values.data()); });
    history.lookups.push_back(HashOfItems(values));
    history.parallel_touches += threaded.IsParallel([&] { CHECK(block.Touch(codes, rows).ok()); });
    threaded.Update(rows);
    history.max_row = std::max(history.max_row, std::ranges::max(rows));
    history.parallel_step_ends += threaded.IsParallel([&] { block.EndStep(); });
  }
  history.checkpoint = HashOfItems(threaded.Checkpoint());
  for (int64_t shard = 0; shard < Hashing::kShards; ++shard) {
    history.counts.rows += block.Count(shard).rows;
    history.counts.waiting += block.Count(shard).waiting;
  }
  history.shortage = block.shortage();
  return history;
}

// Returns the history on one thread, having checked that 2 and 5 threads give the same.
BlockHistory SameHistoryOnAnyThreads(const Hashing& rules, bool removes_keys) {
  BlockHistory alone = RunBlockSteps(rules, 1);
  EXPECT_EQ(alone.parallel_gathers + alone.parallel_touches + alone.parallel_step_ends, 0);
  for (const int threads : {2, 5}) {
    SCOPED_TRACE(absl::StrCat(threads, " threads"));
    const BlockHistory spread = RunBlockSteps(rules, threads);
    EXPECT_EQ(spread.lookups, alone.lookups);
    EXPECT_EQ(spread.checkpoint, alone.checkpoint);
    EXPECT_EQ(spread.max_row, alone.max_row);
    EXPECT_EQ(spread.shortage, alone.shortage);
    EXPECT_EQ(spread.parallel_gathers, std::ssize(alone.lookups));
    EXPECT_EQ(spread.parallel_touches, std::ssize(alone.lookups));
    EXPECT_EQ(spread.parallel_step_ends > 0, removes_keys);
  }
  return alone;
}

// The keys that at least `min_steps` of the steps from `first_step` on have brought.
int64_t KeysSeenIn(int min_steps, int first_step) {
  std::vector<int> sightings(kBlockKeys);
  for (int step = first_step; step < kBlockSteps; ++step) {
    for (const int64_t id : AscendingIds(step, kBlockKeys, 4)) ++sightings[id];
  }
  return std::ranges::count_if(sightings, [&](int count) { return count >= min_steps; });
}

Hashing CappedAt(int64_t shard_keys, Hashing rules) {
  rules.key_bytes = kBlockKeyBytes;
  rules.max_bytes = shard_keys * Hashing::kShards * kBlockKeyBytes;
  return rules;
}

TEST(HashedBlockThreads, EveryKeyGetsOneRowAndNoRowIsWasted) {
  const BlockHistory history = SameHistoryOnAnyThreads({.key_bytes = kBlockKeyBytes}, false);
  EXPECT_EQ(history.counts.rows, KeysSeenIn(1, 0));
  EXPECT_EQ(history.max_row + 1, history.counts.rows);
}

TEST(HashedBlockThreads, KeysWaitForAdmission) {
  const BlockHistory history =
      SameHistoryOnAnyThreads({.admit_after = 3, .key_bytes = kBlockKeyBytes}, false);
  EXPECT_EQ(history.counts.rows, KeysSeenIn(3, 0));
  EXPECT_EQ(history.counts.keys(), KeysSeenIn(1, 0));
}

TEST(HashedBlockThreads, IdleKeysExpireAndTheirRowsAreUsedAgain) {
  const BlockHistory history =
      SameHistoryOnAnyThreads({.evict_after = 2, .key_bytes = kBlockKeyBytes}, true);
  EXPECT_EQ(history.counts.rows, KeysSeenIn(1, kBlockSteps - 2));
  EXPECT_LT(history.max_row + 1, KeysSeenIn(1, 0));
}

TEST(HashedBlockThreads, TheCapEvicts) {
  const BlockHistory history =
      SameHistoryOnAnyThreads(CappedAt(32, {.evicts_when_full = true}), true);
  EXPECT_TRUE(history.shortage.ok());
  EXPECT_GE(history.counts.rows, 30 * Hashing::kShards);
  EXPECT_LE(history.counts.rows, 32 * Hashing::kShards);
}

TEST(HashedBlockThreads, AdmissionExpiryAndTheCapWorkTogether) {
  const Hashing rules = {
      .admit_after = 2, .admit_probability = 0.5, .evict_after = 3, .evicts_when_full = true};
  const BlockHistory history = SameHistoryOnAnyThreads(CappedAt(48, rules), true);
  EXPECT_GT(history.counts.rows, 0);
  EXPECT_GT(history.counts.waiting, 0);
  EXPECT_LE(history.counts.keys(), 48 * Hashing::kShards);
}

TEST(HashedBlockThreads, AFullTableNamesTheSameShard) {
  const BlockHistory history = SameHistoryOnAnyThreads(CappedAt(48, {}), false);
  EXPECT_EQ(history.shortage.code(), absl::StatusCode::kResourceExhausted);
  EXPECT_THAT(std::string(history.shortage.message()), ::testing::HasSubstr("48 keys, and shard"));
}

// The ranges that the pool cuts all lie inside one shard, which only one thread may change.
TEST(HashedBlockThreads, KeysOfOneShardStayOnOneThread) {
  std::vector<uint64_t> checkpoints;
  for (const int threads : {1, 5}) {
    ThreadedBlock threaded({.key_bytes = kBlockKeyBytes}, threads);
    std::vector<int64_t> rows;
    const auto touch = [&] {
      CHECK(threaded.block().Touch(AscendingIds(1, 100'000, 2), rows).ok());
    };
    EXPECT_EQ(threaded.IsParallel(touch), threads > 1);
    threaded.Update(rows);
    threaded.block().EndStep();
    checkpoints.push_back(HashOfItems(threaded.Checkpoint()));
  }
  EXPECT_EQ(checkpoints[0], checkpoints[1]);
}

TEST(HashedBlockThreads, ASmallStepWakesNoHelper) {
  ThreadedBlock threaded({.evict_after = 2, .key_bytes = kBlockKeyBytes}, 5);
  const std::vector<int64_t> codes = AscendingCodes(1, 2'000, 2);
  std::vector<std::byte> values(codes.size() * kBlockWidth * sizeof(float));
  std::vector<int64_t> rows;
  EXPECT_FALSE(threaded.IsParallel([&] {
    threaded.block().Gather(codes, values.data());
    CHECK(threaded.block().Touch(codes, rows).ok());
    threaded.block().EndStep();
  }));
}

}  // namespace
}  // namespace blockmap::test
