// Saving and loading shards, without a job around them.
#include <gmock/gmock.h>
#include <sys/fsuid.h>

#include <fstream>
#include <numeric>
#include <thread>

#include "base/status.h"
#include "runtime/checkpoint/export.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/checkpoint/report.h"
#include "runtime/coordinator/checkpoint_folder.h"
#include "runtime/server/shard_files.h"
#include "tests/support/faulty_disk.h"
#include "tests/support/locations.h"
#include "tests/support/models.h"
#include "tests/support/plans.h"
#include "tests/support/random_models.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::UnorderedElementsAre;

// With this shape `w` is a table that is saved in chains, and step n changes its row n alone.
const Shape kChained = {600, 2};

// All pservers of a plan. An element's value tells its variable, its place and the step.
class Shards {
 public:
  Shards(const Shape& shape, int pservers, const fs::path& folder, FileSystem& disk)
      : plan_(VerifiedPlan(ModelPrograms({{{"w", shape, "adam", shape == kChained}, {"b", {3}}}}),
                           {.pservers = absl::StrCat(pservers),
                            .policy = shape == kChained ? Policy::kRoundRobin : Policy::kBalanced,
                            .min_block_elements = 1})
                  .value()) {
    const CheckpointOptions options = {.folder = folder, .keep = 1, .resume = true};
    folder_ = coordinator::CheckpointFolder::Claim(options, plan_.map, disk, reporter_).value();
    for (int index = 0; index < pservers; ++index) {
      shards_.push_back(
          update::Shard::Create(plan_.map, index, plan_.pservers[index].main, {}, *device_)
              .value());
      stores_.push_back(std::make_unique<server::ShardFiles>(
          server::ShardFiles::Settings{options, index, 2, absl::OkStatus, 1}, *shards_.back(), disk,
          reporter_));
    }
  }

  const BlockMap& map() const { return plan_.map; }

  absl::StatusOr<fs::path> Save(int64_t step) {
    if (!std::exchange(has_started_, true)) {
      for (int index = 0; index < std::ssize(stores_); ++index) RETURN_IF_ERROR(Load(index));
      folder_->EndStart(/*is_refused=*/false);
    }
    ForEachValue(step, [](float& value, float wanted) { value = wanted; });
    const bool is_chained = NoteChangedRow(step);
    const checkpoint::Label label = folder_->NextLabel(step);
    folder_->BeginSave(label);
    absl::Status status;
    for (const auto& store : stores_)
      status.Update(store->Save(label, !is_chained && step % 2 == 0, [] {}));
    const std::string state = LayOutTensors({}, "notes")->header;
    return folder_->Settle(label, status, {step, {{step, *TensorFile::FromBytes(state)}}});
  }

  absl::Status Load(int pserver) {
    return stores_[pserver]->Load(folder_->sources().at(0)).status();
  }

  // Returns the newest checkpoint's step, having checked every value.
  int64_t LoadAll() {
    for (int index = 0; index < std::ssize(stores_); ++index)
      EXPECT_EQ(Load(index), absl::OkStatus());
    const int64_t step = folder_->sources().at(0).step();
    int wrong = 0;
    ForEachValue(step, [&](float value, float wanted) { wrong += value == wanted ? 0 : 1; });
    EXPECT_EQ(wrong, 0);
    return step;
  }

 private:
  bool NoteChangedRow(int64_t row) const {
    if (plan_.map.variables[0].shape != kChained) return false;
    const int64_t table =
        std::ranges::find(map().persistables, "w", &Persistable::name) - map().persistables.begin();
    shards_[plan_.map.variables[0].blocks[0].pserver]->NoteWrite(table, 2 * row, 2);
    return true;
  }

  void ForEachValue(int64_t step, const std::function<void(float&, float)>& visit) const {
    for (const auto& shard : shards_) {
      for (const update::Holding& holding : shard->Holdings()) {
        const int64_t variable = holding.persistable - plan_.map.persistables.data();
        int64_t place = holding.offset_elements;
        for (float& value : std::span(reinterpret_cast<float*>(holding.values.data()),
                                      holding.values.size() / sizeof(float))) {
          const int64_t row = place / 2;
          const int64_t changed =
              holding.persistable->shape != kChained ? step : (row <= step ? row : 0);
          visit(value, static_cast<float>(place++ * 7 + variable * 100 + changed * 1000));
        }
      }
    }
  }

  const Plan plan_;
  const std::unique_ptr<kernels::Device> device_ = kernels::MakeCpuDevice(1);
  std::vector<std::unique_ptr<update::Shard>> shards_;
  SilentReporter reporter_;
  std::unique_ptr<coordinator::CheckpointFolder> folder_;
  std::vector<std::unique_ptr<server::ShardFiles>> stores_;
  bool has_started_ = false;
};

TEST(ShardFiles, SixRowsSavedOnFourPserversLoadOnFourOneAndSeven) {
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

enum class Fault { kOnce, kKill, kPowerCutThatLosesAll, kPowerCutThatLosesSome };

enum class Saving { kWhole, kAChain, kACompactedChain };

void PrintTo(Saving saving, std::ostream* out) {
  *out << std::array{"Whole", "AChain", "ACompactedChain"}.at(static_cast<size_t>(saving));
}

class FaultInASave : public ::testing::TestWithParam<Saving> {
 protected:
  static Shape shape() { return GetParam() == Saving::kWhole ? Shape{6, 2} : kChained; }

  // Saves step 4, in place of step 3. Returns whether the fault came before that was over.
  static bool SaveWithFault(const fs::path& folder, Fault fault, int operations, int64_t& newest) {
    FaultyDisk disk;
    absl::StatusOr<fs::path> saved;
    {
      Shards shards(shape(), 2, folder, disk);
      EXPECT_TRUE(shards.Save(2).ok() && shards.Save(3).ok());
      if (GetParam() == Saving::kACompactedChain) disk.LoseLinks();
      disk.FailAfter(operations, fault != Fault::kOnce);
      saved = shards.Save(4);
      newest = saved.ok() ? 4 : 3;
      // The rows of a save that has failed must be in the next.
      if (fault == Fault::kOnce && disk.has_failed() && operations % 2 == 0) {
        EXPECT_EQ(shards.Save(newest = 5).status(), absl::OkStatus());
      }
    }
    Dice dice(operations);
    disk.Crash([&] {
      return fault == Fault::kPowerCutThatLosesAll ||
             (fault == Fault::kPowerCutThatLosesSome && dice.OneIn(2));
    });
    if (!saved.ok()) {
      EXPECT_THAT(std::string(saved.status().message()), HasSubstr("No space left"));
    }
    if (!disk.has_failed()) ExpectSavedAsNamed(*saved);
    return disk.has_failed();
  }

  static void ExpectSavedAsNamed(const fs::path& path) {
    const checkpoint::Manifest manifest = checkpoint::ReadManifest(path).value();
    const auto changes = checkpoint::ChangesAt(manifest.tensors.at("w").changes, 0);
    ASSERT_EQ(changes.size(), GetParam() == Saving::kWhole    ? 0
                              : GetParam() == Saving::kAChain ? 2
                                                              : 1);
    for (const checkpoint::Change* change : changes)
      EXPECT_EQ(change->is_merged, GetParam() == Saving::kACompactedChain);
  }
};

TEST_P(FaultInASave, WhicheverOperationFailsAWholeCheckpointIsFoundAndTheNextSaveTidiesUp) {
  for (const Fault fault :
       {Fault::kOnce, Fault::kKill, Fault::kPowerCutThatLosesAll, Fault::kPowerCutThatLosesSome}) {
    std::set<int64_t> found;
    bool has_failed = true;
    for (int operations = 0; has_failed; ++operations) {
      SCOPED_TRACE(absl::StrCat("fault ", fault, " after ", operations, " operations"));
      const ScratchFolder scratch;
      const fs::path folder = scratch / "checkpoints";
      int64_t promised = 0;
      has_failed = SaveWithFault(folder, fault, operations, promised);
      std::ostringstream report;
      EXPECT_EQ(checkpoint::Verify(folder, report), absl::OkStatus()) << report.str();
      FaultyDisk mended;
      Shards next(shape(), operations % 2 == 0 ? 1 : 3, folder, mended);
      const int64_t step = next.LoadAll();
      EXPECT_GE(step, promised);
      found.insert(step);
      const std::string name = absl::StrCat("step-", step + 1);
      EXPECT_EQ(next.Save(step + 1).value_or(""), folder / name);
      EXPECT_EQ(checkpoint::Verify(folder, report), absl::OkStatus()) << report.str();
      EXPECT_THAT(*NamesIn(folder), UnorderedElementsAre(".lock", name));
      EXPECT_EQ(NamesIn(folder / name)->size(),
                checkpoint::ReadManifest(folder / name)->files.size() + 1);
    }
    EXPECT_THAT(found, ::testing::IsSupersetOf({3, 4}));
  }
}

INSTANTIATE_TEST_SUITE_P(ShardFiles, FaultInASave,
                         ::testing::Values(Saving::kWhole, Saving::kAChain,
                                           Saving::kACompactedChain));

TEST(ShardFiles, ACheckpointThatAnotherHasPutThereIsNeitherOverwrittenNorRemoved) {
  const ScratchFolder folder;
  FaultyDisk disk;
  Shards shards({6, 2}, 2, folder.path(), disk);
  fs::copy(shards.Save(1).value(), folder / "step-2");
  EXPECT_THAT(std::string(shards.Save(2).status().message()), HasSubstr("other than this job"));
  EXPECT_TRUE(shards.Save(3).ok());
  EXPECT_THAT(*NamesIn(folder.path()), UnorderedElementsAre(".lock", "step-2", "step-3"));
  EXPECT_EQ(checkpoint::ReadManifest(folder / "step-2")->step, 1);
}

TEST(ShardFiles, PruningALinkLeavesWhatItLeadsTo) {
  const ScratchFolder scratch;
  FaultyDisk disk;
  const fs::path kept = Shards({6, 2}, 1, scratch / "first", disk).Save(1).value();
  fs::create_directories(scratch / "second");
  fs::create_directory_symlink(kept, scratch / "second/step-1");
  ASSERT_TRUE(Shards({6, 2}, 1, scratch / "second", FileSystem::Real()).Save(2).ok());
  EXPECT_FALSE(fs::exists(scratch / "second/step-1"));
  std::ostringstream report;
  EXPECT_EQ(checkpoint::Verify(kept, report), absl::OkStatus());
}

TEST(ShardFiles, AParentThatCannotBeListedIsNoHindrance) {
  const ScratchFolder scratch;
  fs::permissions(scratch.path(), static_cast<fs::perms>(0333));
  std::thread([&] {
    setfsuid(65534);  // Root may list anything. This holds for this thread alone.
    EXPECT_EQ(Shards({6, 2}, 2, scratch / "saved", FileSystem::Real()).Save(1).status(),
              absl::OkStatus());
    EXPECT_EQ(checkpoint::Export({scratch / "saved", scratch / "export"}).status(),
              absl::OkStatus());
  }).join();
  fs::permissions(scratch.path(), fs::perms::owner_all);
}

TEST(ShardFiles, APserverReadsOnlyItsOwnRanges) {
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
