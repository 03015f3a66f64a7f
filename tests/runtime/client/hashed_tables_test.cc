// Hashed tables on real pservers, and their checkpoints and exports.
#include <limits>
#include <numeric>
#include <random>

#include "runtime/checkpoint/export.h"
#include "runtime/tensors/safetensors.h"
#include "tests/runtime/client/calls.h"
#include "tests/support/refusal.h"
#include "tests/support/served_plan.h"
#include "tests/support/table_options.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;
using ::testing::UnorderedElementsAreArray;
using Keys = std::vector<int64_t>;

constexpr int64_t kWidth = 3;
// The least that is allowed: 16 keys in each shard.
const std::string kCap = absl::StrCat(R"("max_memory": )", 16 * Hashing::kShards * (12 + 32));

// One trainer of a table whose rows start as ones, with SGD at a rate of 1.
class TableJob {
 public:
  explicit TableJob(const std::string& settings = "", int pservers = 3,
                    const PserverOptions& pserver = {}, Transport transport = Transport::kAuto)
      : plan_(Table({10, kWidth}),
              TableOptions(absl::StrCat(R"("hashed": true, "learning_rate": 1)",
                                        settings.empty() ? "" : ", ", settings),
                           {.pservers = absl::StrCat(pservers)})
                  .get(),
              transport, pserver),
        client_(plan_.Connect()) {}

  Client& client() const { return *client_; }
  Keys AllKeys() const { return client_->ReadKeys(0).value(); }
  std::vector<float> RowsOf(const Keys& keys) const { return Rows(*client_, 0, keys); }
  std::vector<float> FirstOfEach(const Keys& keys) const {
    const std::vector<float> rows = RowsOf(keys);
    std::vector<float> firsts;
    for (size_t i = 0; i < rows.size(); i += kWidth) firsts.push_back(rows[i]);
    return firsts;
  }
  absl::Status Step(const Keys& keys, float gradient = 0.25) const {
    RETURN_IF_ERROR(client_->BeginStep(1));
    RETURN_IF_ERROR(PushRows(*client_, 0, keys, gradient));
    RETURN_IF_ERROR(client_->Pull());
    return client_->Wait();
  }
  absl::Status End() {
    RETURN_IF_ERROR(client_->Close());
    return plan_.Outcome();
  }

 private:
  ServedPlan plan_;
  std::unique_ptr<Client> client_;
};

Keys KeysOfShard(int64_t shard, size_t count) {
  Keys keys;
  for (int64_t key = 0; keys.size() < count; ++key) {
    if (Hashing::ShardOf(key) == shard) keys.push_back(key);
  }
  return keys;
}

PserverOptions SavingTo(const fs::path& folder) {
  return {.checkpoints = {.folder = folder, .keep = 10, .resume = true}};
}

TEST(HashedTable, AnyIdIsAKeyAndALookupMakesNoRow) {
  const Keys keys = {std::numeric_limits<int64_t>::min(), -1, 0, int64_t{1} << 32,
                     std::numeric_limits<int64_t>::max()};
  for (const Transport transport : {Transport::kAuto, Transport::kTcp}) {
    TableJob job("", 3, {}, transport);
    EXPECT_THAT(job.RowsOf(keys), Each(1));
    EXPECT_THAT(job.AllKeys(), IsEmpty());
    ASSERT_OK(job.Step(keys));
    ASSERT_OK(job.Step({-1, 0, -1}));
    EXPECT_THAT(job.FirstOfEach(keys), ElementsAre(0.75, 0.25, 0.5, 0.75, 0.75));
    EXPECT_THAT(job.AllKeys(), UnorderedElementsAreArray(keys));
    EXPECT_THAT(job.client().Read("t", 0, {}), IsRefusal("keys and no ranges"));
    ASSERT_OK(job.End());
  }
}

TEST(HashedTable, GrowsPastManyMovesOfItsMemory) {
  TableJob job("", 1);
  Keys keys(300'000);
  for (int step = 0; step < 3; ++step) {
    std::iota(keys.begin(), keys.end(), step * 200'000);
    ASSERT_OK(job.Step(keys));
  }
  EXPECT_EQ(job.AllKeys().size(), 700'000U);
  EXPECT_THAT(job.FirstOfEach({0, 250'000, 350'000, 699'999, 700'000}),
              ElementsAre(0.75, 0.5, 0.75, 0.75, 1));
}

TEST(HashedTable, FirstValuesFollowSeedAndKeyAlone) {
  const std::string normal = R"("initializer": ["normal", 2, 0.5])";
  Keys keys(4000);
  std::iota(keys.begin(), keys.end(), -2000);
  const std::vector<float> unmade = TableJob(normal, 1).RowsOf(keys);
  const TableJob job(normal, 3);
  ASSERT_OK(job.Step(keys, 0));
  EXPECT_TRUE(job.RowsOf(keys) == unmade);
  EXPECT_FALSE(TableJob(normal, 1, {.seed = 1}).RowsOf(keys) == unmade);
  double sum = 0;
  double squares = 0;
  for (const double value : unmade) {
    sum += value;
    squares += (value - 2) * (value - 2);
  }
  EXPECT_NEAR(sum / 12'000, 2, 0.02);
  EXPECT_NEAR(squares / 12'000, 0.25, 0.02);
}

TEST(HashedTable, AKeyReadsAsZerosUntilItsNthStep) {
  const TableJob job(R"("admit_after": 3)");
  ASSERT_OK(job.Step({5, 5, 5, 6}));
  ASSERT_OK(job.Step({5}));
  EXPECT_THAT(job.RowsOf({5, 6, 7}), Each(0));
  EXPECT_THAT(job.AllKeys(), IsEmpty());
  ASSERT_OK(job.Step({5, 6}));
  EXPECT_THAT(job.FirstOfEach({5, 6}), ElementsAre(0.75, 0));
}

TEST(HashedTable, AdmitsWithAProbabilityInEachStep) {
  const TableJob job(R"("admit_probability": 0.25)");
  Keys keys(8000);
  std::iota(keys.begin(), keys.end(), 0);
  for (const double admitted : {2000, 3500}) {
    ASSERT_OK(job.Step(keys));
    EXPECT_NEAR(static_cast<double>(job.AllKeys().size()), admitted, 150);
  }
}

TEST(HashedTable, AKeyThatWasIdleStartsAfreshWithItsState) {
  const TableJob job(R"("evict_after": 2, "optimizer": "adagrad", "epsilon": 1e-20)");
  ASSERT_OK(job.Step({1, 2}));
  ASSERT_OK(job.Step({2}, 0));
  EXPECT_THAT(job.FirstOfEach({1, 2}), ElementsAre(0, 0));
  ASSERT_OK(job.Step({2}, 0));
  EXPECT_THAT(job.FirstOfEach({1, 2}), ElementsAre(1, 0));
  EXPECT_THAT(job.AllKeys(), ElementsAre(2));
  ASSERT_OK(job.Step({1}));
  EXPECT_THAT(job.RowsOf({1}), Each(0));
}

TEST(HashedTable, AFullShardEvictsItsLeastRecentKeysOrEndsTheJob) {
  const Keys keys = KeysOfShard(7, 17);
  const TableJob evicting(kCap + R"(, "when_full": "evict")");
  for (const int64_t key : keys) ASSERT_OK(evicting.Step({key, keys[0]}));
  Keys kept = keys;
  kept.erase(kept.begin() + 1, kept.begin() + 3);
  EXPECT_THAT(evicting.AllKeys(), UnorderedElementsAreArray(kept));

  const TableJob failing(kCap);
  ASSERT_OK(failing.Step({keys.begin(), keys.end() - 1}));
  EXPECT_THAT(std::string(failing.Step(keys).message()),
              HasSubstr("'t' is full: its max_memory of 2.8 MiB"));
}

TEST(HashedTable, StopsGrowingAtThePserversMemoryEvenIfNoKeyIsAdmitted) {
  const TableJob job(R"("admit_after": 9)", 1, {.checkpoints = {.memory_bytes = 1 << 20}});
  EXPECT_THAT(std::string(job.Step({2}).message()), HasSubstr("--pserver-memory is used up"));
}

TEST(HashedTable, AFullOneIsSavedAndResumesWithMoreRoom) {
  for (const int64_t shard : {0, 4095}) {
    const ScratchFolder saved;
    const Keys keys = KeysOfShard(shard, 17);
    {
      const TableJob job(kCap, 3, SavingTo(saved.path()));
      absl::Status status = job.Step(keys);
      for (int step = 0; status.ok() && step < 100'000; ++step) status = job.Step({});
      EXPECT_THAT(std::string(status.message()),
                  AllOf(HasSubstr("'t' is full"), HasSubstr("is saved, and --resume")));
    }
    EXPECT_THAT(TableJob("", 2, SavingTo(saved.path())).RowsOf(keys), Each(0.75));
  }
}

TEST(HashedTable, ARefusedLoadNamesTheCapThatIsEnough) {
  const ScratchFolder saved;
  TableJob roomy("", 3, SavingTo(saved.path()));
  ASSERT_OK(roomy.Step(KeysOfShard(3, 20)));
  ASSERT_OK(roomy.Step(KeysOfShard(4095, 40)));
  ASSERT_OK(roomy.End());
  ServedPlan cramped(
      Table({10, kWidth}),
      TableOptions(R"("hashed": true, "learning_rate": 1, )" + kCap, {.pservers = "1"}).get(),
      Transport::kAuto, SavingTo(saved.path()));
  EXPECT_THAT(cramped.Outcome(), IsRefusal("'t' need a max_memory of 7MiB, not 2.8 MiB"));
  EXPECT_EQ(TableJob(R"("max_memory": "7MiB")", 2, SavingTo(saved.path())).AllKeys().size(), 60U);
}

TEST(HashedTable, WarnsOnceOfTheKeysThatALoadDrops) {
  const ScratchFolder saved;
  TableJob roomy("", 1, SavingTo(saved.path()));
  for (const int64_t shard : {3, 4}) ASSERT_OK(roomy.Step(KeysOfShard(shard, 20)));
  ASSERT_OK(roomy.End());
  ::testing::internal::CaptureStderr();
  const Keys kept =
      TableJob(kCap + R"(, "when_full": "evict")", 1, SavingTo(saved.path())).AllKeys();
  const std::string log = ::testing::internal::GetCapturedStderr();
  EXPECT_EQ(kept.size(), 30U);
  const std::string warning = "warning: the hashed table 't' has reached its max_memory of 2.8 MiB";
  EXPECT_THAT(log, HasSubstr(warning));
  EXPECT_EQ(log.find(warning), log.rfind(warning));
}

TEST(HashedTable, ResumesOnlyWithItsSeedAndContinuesWithAny) {
  const ScratchFolder saved;
  PserverOptions options = SavingTo(saved / "first");
  options.seed = 7;
  for (const int pservers : {3, 2}) {
    TableJob job("", pservers, options);
    ASSERT_OK(job.Step({1}));
    ASSERT_OK(job.End());
  }
  options.seed = 8;
  ServedPlan reseeded(
      Table({10, kWidth}),
      TableOptions(R"("hashed": true, "learning_rate": 1)", {.pservers = "1"}).get(),
      Transport::kAuto, options);
  EXPECT_THAT(reseeded.Outcome(), IsRefusal("it was saved with --seed 7, not 8"));
  options.checkpoints = {.folder = saved / "second", .continue_from = saved / "first"};
  EXPECT_THAT(TableJob("", 2, options).RowsOf({1}), Each(0.5));
}

TEST(HashedTable, AWriteKeepsTheStateOfAKeyThatIsThere) {
  const TableJob job(R"("optimizer": "adagrad", "epsilon": 1e-20)");
  ASSERT_OK(job.Step({1}, 3));
  const std::vector<float> zeros(2 * kWidth);
  ASSERT_OK(job.client().WriteRows(0, Keys{1, 2}, std::as_bytes(std::span(zeros))));
  ASSERT_OK(job.Step({1, 2}, 4));
  EXPECT_THAT(job.FirstOfEach({1, 2}), ElementsAre(-0.8F, -1));
}

TEST(HashedTable, RowWiseAdagradKeepsOneSumAndBoundsHold) {
  const TableJob job(R"("optimizer": "rowwise_adagrad", "initial_accumulator": 13,
                        "epsilon": 1e-20, "bounds": [0.125, 1.125])");
  const std::vector<float> gradient = {-2, 2, 10};
  ASSERT_OK(job.client().BeginStep(1));
  ASSERT_OK(job.client().PushRows(0, Keys{4}, std::as_bytes(std::span(gradient))));
  EndStep(job.client());
  EXPECT_THAT(job.RowsOf({4}), ElementsAre(1.125, 1 - 2.0F / 7, 0.125));
  ASSERT_OK(job.Step({4}, -24));
  ASSERT_OK(job.Step({4}, 60));
  EXPECT_THAT(job.RowsOf({4}), ElementsAre(1.125F - 60.0F / 65, 1.125F - 60.0F / 65,
                                           0.125F + 24.0F / 25 - 60.0F / 65));
}

TEST(HashedTable, WrittenRowsReplaceAndAdd) {
  const TableJob job;
  ASSERT_OK(job.Step({1, 2}));
  Keys keys(400'000);
  std::iota(keys.begin(), keys.end(), 2);
  std::vector<float> rows(keys.size() * kWidth);
  std::iota(rows.begin(), rows.end(), 0);
  ASSERT_OK(job.client().WriteRows(0, keys, std::as_bytes(std::span(rows))));
  EXPECT_TRUE(job.RowsOf(keys) == rows);
  EXPECT_THAT(job.RowsOf({1}), Each(0.75));
}

std::string Exported(const fs::path& checkpoint, const fs::path& since = {}) {
  const ScratchFolder scratch;
  EXPECT_EQ(checkpoint::Export({checkpoint, scratch / "out", false, true, since}).status(),
            absl::OkStatus());
  return ReadFile(scratch / "out").value_or("");
}

// Admission, both kinds of eviction and state, on keys that crowd a few shards.
TEST(HashedTable, NeitherLayoutsNorResumesChangeABit) {
  const std::string settings = absl::StrCat(
      R"("optimizer": "adam", "initializer": ["uniform", -1, 1], "admit_after": 2,
         "admit_probability": 0.7, "evict_after": 9, "when_full": "evict", "max_memory": )",
      16 * Hashing::kShards * (36 + 32));
  Keys pool;
  for (const int64_t shard : {0, 1365, 1366, 4095}) {
    std::ranges::copy(KeysOfShard(shard, 15 + shard % 16), std::back_inserter(pool));
  }
  const auto train = [&](const std::vector<int>& layouts) {
    const ScratchFolder saved;
    std::mt19937 random(1);
    for (const int pservers : layouts) {
      TableJob job(settings, pservers, SavingTo(saved.path()));
      for (size_t step = 0; step < 60 / layouts.size(); ++step) {
        Keys keys(12);
        for (int64_t& key : keys) key = pool[random() % pool.size()];
        EXPECT_EQ(job.Step(keys, job.RowsOf(keys)[0] + 0.5F), absl::OkStatus());
      }
      EXPECT_GT(job.AllKeys().size(), 10U);
      EXPECT_EQ(job.End(), absl::OkStatus());
    }
    return Exported(saved.path());
  };
  const std::string unbroken = train({1});
  EXPECT_TRUE(train({3}) == unbroken);
  EXPECT_TRUE(train({2, 5, 1, 3}) == unbroken);
}

template <typename T>
std::vector<T> ValuesIn(const TensorFile& file, const std::string& name) {
  const std::span<const std::byte> bytes = file.tensors().at(name).bytes;
  std::vector<T> values(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(values.data()));
  return values;
}

TEST(HashedTable, AnExportSinceHasTheChangedAndEvictedKeysAndAWholeOneStartsAJob) {
  const ScratchFolder saved;
  PserverOptions options = SavingTo(saved / "checkpoints");
  options.checkpoints.every = 1;
  TableJob job(R"("evict_after": 2)", 3, options);
  ASSERT_OK(job.Step({1, 2, -3}));
  ASSERT_OK(job.Step({2, -3}));
  ASSERT_OK(job.Step({-3, 4}));
  ASSERT_OK(job.End());
  const fs::path& folder = options.checkpoints.folder;
  const TensorFile delta = *TensorFile::FromBytes(Exported(folder, folder / "step-2"));
  const Keys changed = ValuesIn<int64_t>(delta, "t@keys");
  ASSERT_THAT(changed, UnorderedElementsAre(-3, 4));
  EXPECT_EQ(ValuesIn<float>(delta, "t")[0], changed[0] == 4 ? 0.75 : 0.25);
  EXPECT_THAT(ValuesIn<int64_t>(delta, "t@evicted"), ElementsAre(1));
  EXPECT_THAT(Refusal(checkpoint::Export({folder, saved / "paddle", true})), HasSubstr("no form"));

  ASSERT_OK(WriteFile(saved / "whole", Exported(folder)));
  EXPECT_THAT(TableJob("", 2, {.init = saved / "whole"}).FirstOfEach({1, 2, -3, 4}),
              ElementsAre(1, 0.5, 0.25, 0.75));
}

TEST(HashedTable, StartsFromTheSampleExportOfVersionOne) {
  const TableJob job("", 2, {.init = SourcePath("tests/fixtures/formats/export_v1.safetensors")});
  EXPECT_THAT(job.FirstOfEach({-1, 2, 3}), ElementsAre(1 - 0.8F, 1 - 0.8F, 1));
}

// The sample is what these first steps saved, on two pservers.
TEST(HashedTable, ResumesFromTheSampleCheckpoint) {
  const std::string settings =
      R"("admit_after": 2, "evict_after": 3, "optimizer": "rowwise_adagrad",
                                  "initial_accumulator": 9, "epsilon": 1e-20)";
  const ScratchFolder saved;
  TableJob first(settings, 2, SavingTo(saved / "fresh"));
  ASSERT_OK(first.Step({-1, 2}, 4));
  ASSERT_OK(first.Step({-1, 2}, 4));
  ASSERT_OK(first.Step({-1, 3}, 0));
  ASSERT_OK(first.End());
  fs::create_directory(saved / "sample");
  fs::copy(SourcePath("tests/fixtures/formats/hashed_checkpoint_v1"), saved / "sample/step-3");
  for (const char* folder : {"fresh", "sample"}) {
    const TableJob job(settings, 3, SavingTo(saved / folder));
    ASSERT_OK(job.Step({3}, 4));
    ASSERT_OK(job.Step({-1}, 12));
    EXPECT_THAT(job.FirstOfEach({-1, 2, 3}), ElementsAre(1 - 0.8F - 12.0F / 13, 0, 1 - 0.8F));
  }
}

}  // namespace
}  // namespace blockmap::test
