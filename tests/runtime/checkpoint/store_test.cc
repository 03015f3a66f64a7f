// Saving and loading shards, without a job around them.
#include <gmock/gmock.h>

#include <fstream>
#include <numeric>

#include "runtime/checkpoint/reader.h"
#include "runtime/checkpoint/report.h"
#include "runtime/server/shard_store.h"
#include "tests/support/faulty_disk.h"
#include "tests/support/locations.h"
#include "tests/support/models.h"
#include "tests/support/plans.h"
#include "transpiler/base/status.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

// All pservers of a plan. An element's value tells its variable, its place and the step.
class Shards {
 public:
  Shards(const Shape& shape, int pservers, const fs::path& folder, FileSystem& disk)
      : plan_(VerifiedPlan(ModelPrograms({{{"w", shape, "adam"}, {"b", {3}}}}),
                           {.pservers = absl::StrCat(pservers), .min_block_elements = 1})
                  .value()) {
    for (int index = 0; index < pservers; ++index) {
      shards_.push_back(
          update::Shard::Create(plan_.map, index, plan_.pservers[index].main, {}, *device_)
              .value());
      const CheckpointOptions options = {.folder = folder, .keep = 1, .resume = true};
      stores_.push_back(server::ShardStore::Open({options, index, 2, {}, [](const std::string&) {}},
                                                 *shards_.back(), disk)
                            .value());
    }
  }

  const BlockMap& map() const { return plan_.map; }

  absl::StatusOr<fs::path> Save(int64_t step) {
    ForEachValue(step, [](float& value, float wanted) { value = wanted; });
    absl::Status status;
    for (const auto& store : stores_) status.Update(store->Save(step, step % 2 == 0, [] {}));
    const std::string state = LayOutTensors({}, "notes")->header;
    return stores_[0]->Settle(step, status, {step, {{step, *TensorFile::FromBytes(state)}}});
  }

  absl::Status Load(int pserver) {
    return stores_[pserver]->Load(stores_[0]->origins().at(0)).status();
  }

  // Returns the newest checkpoint's step, having checked every value.
  int64_t LoadAll() {
    for (int index = 0; index < std::ssize(stores_); ++index)
      EXPECT_EQ(Load(index), absl::OkStatus());
    const int64_t step = stores_[0]->origins().at(0).label.step;
    int wrong = 0;
    ForEachValue(step, [&](float value, float wanted) { wrong += value == wanted ? 0 : 1; });
    EXPECT_EQ(wrong, 0);
    return step;
  }

 private:
  void ForEachValue(int64_t step, const std::function<void(float&, float)>& visit) const {
    for (const auto& shard : shards_) {
      for (const update::Holding& holding : shard->Holdings()) {
        const int64_t variable = holding.persistable - plan_.map.persistables.data();
        int64_t place = holding.offset_elements;
        for (float& value : std::span(reinterpret_cast<float*>(holding.values.data()),
                                      holding.values.size() / sizeof(float))) {
          visit(value, static_cast<float>(place++ * 7 + variable * 100 + step * 1000));
        }
      }
    }
  }

  const Plan plan_;
  const std::unique_ptr<kernels::Device> device_ = kernels::MakeCpuDevice(1);
  std::vector<std::unique_ptr<update::Shard>> shards_;
  std::vector<std::unique_ptr<server::ShardStore>> stores_;
};

TEST(ShardStore, SixRowsSavedOnFourPserversLoadOnFourOneAndSeven) {
  const ScratchFolder folder;
  FaultyDisk disk;
  {
    Shards saving({6, 2}, 4, folder.path(), disk);
    ASSERT_GE(saving.map().variables[0].blocks.size(), 3);
    ASSERT_TRUE(saving.Save(5).ok());
  }
  for (const int pservers : {4, 1, 7}) {
    EXPECT_EQ(Shards({6, 2}, pservers, folder.path(), disk).LoadAll(), 5);
  }
}

enum class Fault { kOnce, kCrash, kCrashThatKeepsRenames };

TEST(ShardStore, WhicheverWriteSyncOrRenameFailsAWholeCheckpointIsFound) {
  for (const Fault fault : {Fault::kOnce, Fault::kCrash, Fault::kCrashThatKeepsRenames}) {
    std::set<int64_t> found;
    bool has_failed = true;
    for (int operations = 0; has_failed; ++operations) {
      SCOPED_TRACE(absl::StrCat("fault ", fault, " after ", operations, " operations"));
      const ScratchFolder scratch;
      const fs::path folder = scratch / "checkpoints";
      FaultyDisk disk;
      absl::StatusOr<fs::path> second;
      {
        Shards shards({6, 2}, 2, folder, disk);
        ASSERT_TRUE(shards.Save(1).ok());
        disk.FailAfter(operations, fault != Fault::kOnce);
        second = shards.Save(2);
        has_failed = disk.has_failed();
        if (fault != Fault::kOnce) disk.Crash(fault == Fault::kCrashThatKeepsRenames);
      }
      if (!second.ok()) {
        EXPECT_THAT(std::string(second.status().message()), HasSubstr("No space left"));
      }
      std::ostringstream report;
      EXPECT_EQ(checkpoint::Verify(folder, report), absl::OkStatus()) << report.str();
      FaultyDisk mended;
      const int64_t step = Shards({6, 2}, 3, folder, mended).LoadAll();
      EXPECT_GE(step, second.ok() ? 2 : 1);
      found.insert(step);
      for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
        EXPECT_THAT(entry.path().filename(), ::testing::AnyOf(".lock", "step-1", "step-2"));
      }
    }
    EXPECT_THAT(found, ::testing::ElementsAre(1, 2));
  }
}

TEST(ShardStore, APserverReadsOnlyItsOwnRanges) {
  const ScratchFolder folder;
  FaultyDisk disk;
  const Shape shape = {2048, 1024};
  const fs::path saved = Shards(shape, 1, folder.path(), disk).Save(1).value();
  const checkpoint::Piece whole = checkpoint::ReadManifest(saved)->tensors.at("w").pieces.at(0);
  std::fstream(saved / "pserver_0.safetensors").seekp(whole.position + (6 << 20)) << "damage";
  Shards loading(shape, 2, folder.path(), disk);
  const int owner = loading.map().variables[0].blocks.back().pserver;
  EXPECT_EQ(loading.Load(1 - owner), absl::OkStatus());
  EXPECT_THAT(std::string(loading.Load(owner).message()), HasSubstr("step-1' is damaged: bytes "));
}

}  // namespace
}  // namespace blockmap::test
