// Checkpoints of real jobs that save only what has changed.
#include <fstream>

#include "runtime/checkpoint/chain.h"
#include "runtime/checkpoint/export.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/checkpoint/report.h"
#include "runtime/client/connect.h"
#include "tests/runtime/client/large_table.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::UnorderedElementsAre;

std::string ExportWithState(const fs::path& checkpoint) {
  const ScratchFolder scratch;
  EXPECT_EQ(checkpoint::Export({checkpoint, scratch / "out", false, true}).status(),
            absl::OkStatus());
  return ReadFile(scratch / "out").value_or("");
}

// Of the one table, at its first element.
size_t LengthOfChain(const fs::path& path) {
  const checkpoint::Manifest manifest = checkpoint::ReadManifest(path).value();
  const auto& changes =
      manifest.tables.empty() ? manifest.tensors.at("t").changes : manifest.tables.at("t").changes;
  return checkpoint::ChangesAt(changes, 0).size();
}

fs::path FileNamed(const fs::path& checkpoint, const std::string& start) {
  for (const auto& entry : fs::directory_iterator(checkpoint)) {
    if (entry.path().filename().string().starts_with(start)) return entry;
  }
  ADD_FAILURE() << checkpoint << " has no " << start;
  return {};
}

class Chains : public ::testing::TestWithParam<const char*> {
 protected:
  std::string UnbrokenUpTo(int64_t step) const {
    const ScratchFolder folder;
    LargeTable job(GetParam(), 1, {.folder = folder.path()});
    job.StepUpTo(step);
    job.End();
    return ExportWithState(folder.path());
  }

  const ScratchFolder saved_;
};

// A job that is dropped saves no more, so each resume reads a chain.
TEST_P(Chains, ResumeOnAnyLayoutWithEveryBit) {
  for (const auto& [pservers, last] : {std::pair(2, 6), {3, 10}, {1, 13}, {2, 16}}) {
    const LargeTable job(GetParam(), pservers, LargeTable::SavingEachStep(saved_.path(), 1));
    job.StepUpTo(last);
    EXPECT_GE(LengthOfChain(job.Checkpoint()), 3U) << pservers;
  }
  EXPECT_TRUE(ExportWithState(saved_.path()) == UnbrokenUpTo(16));
}

// Rows change, and keys are admitted and expire, between the passes of the copy.
TEST_P(Chains, GoOnAfterAResizeThatHasCopiedEveryRowAndKey) {
  LargeTable job(GetParam(), 1, {.folder = saved_.path(), .every = 3});
  job.StepUpTo(1);
  ASSERT_OK(job.Resize(3));
  job.StepUpTo(39);
  ASSERT_OK(job.Resize(2));
  const int64_t last = job.client().steps() + 8;
  job.StepUpTo(last);
  job.End();
  EXPECT_TRUE(ExportWithState(saved_.path()) == UnbrokenUpTo(last));
}

// Most hashed keys expire at step 42, when the chain has been compacted.
TEST_P(Chains, AreCompactedAndOutliveTheKeysThatExpire) {
  const LargeTable job(GetParam(), 1, LargeTable::SavingEachStep(saved_.path(), 2));
  size_t longest = 0;
  while (job.client().steps() < 46) {
    ASSERT_NO_FATAL_FAILURE(job.Step());
    longest = std::max(longest, LengthOfChain(job.Checkpoint()));
  }
  EXPECT_EQ(longest, checkpoint::kMaxChanges);
  EXPECT_LT(LengthOfChain(job.Checkpoint()), 16U);
  EXPECT_TRUE(ExportWithState(job.Checkpoint()) == UnbrokenUpTo(46));
}

TEST_P(Chains, ASaveWritesLittleAndACopyOfOneCheckpointIsWhole) {
  const ScratchFolder elsewhere;
  {
    const LargeTable job(GetParam(), 2, LargeTable::SavingEachStep(saved_.path(), 9));
    job.StepUpTo(5);
  }
  uintmax_t all = 0;
  uintmax_t own = 0;
  for (const auto& entry : fs::directory_iterator(saved_ / "step-5")) {
    all += entry.file_size();
    own += entry.hard_link_count() == 1 ? entry.file_size() : 0;
  }
  EXPECT_LT(own * 40, all);
  fs::copy(saved_ / "step-5", elsewhere / "step-5");
  EXPECT_TRUE(ExportWithState(elsewhere.path()) == UnbrokenUpTo(5));
}

TEST_P(Chains, KeepAlsoLeavesOneThatSharesNoFileToFallBackOn) {
  {
    LargeTable job(GetParam(), 1, LargeTable::SavingEachStep(saved_.path(), 2));
    job.StepUpTo(6);
    job.End();
  }
  ASSERT_THAT(*NamesIn(saved_.path()), UnorderedElementsAre(".lock", "step-1", "step-5", "step-6"));
  const fs::path shared = FileNamed(saved_ / "step-6", "block_");
  std::fstream(shared).seekp(1 << 20) << "damage";
  std::ostringstream report;
  EXPECT_TRUE(absl::IsDataLoss(checkpoint::Verify(saved_ / "step-6", report)));
  EXPECT_THAT(report.str(), HasSubstr(shared.filename().string()));

  const LargeTable job(GetParam(), 2, LargeTable::SavingEachStep(saved_.path(), 2));
  EXPECT_EQ(job.client().steps(), 1);
  job.StepUpTo(6);
  EXPECT_TRUE(ExportWithState(job.Checkpoint()) == UnbrokenUpTo(6));
}

TEST_P(Chains, NoFileIsInAllTheCheckpointsThatAreKept) {
  const LargeTable job(GetParam(), 2, LargeTable::SavingEachStep(saved_.path(), 2));
  for (job.StepUpTo(2); job.client().steps() < 38 && !HasFailure(); job.Step()) {
    std::map<std::string, size_t> counts;
    const std::vector<fs::path> kept = checkpoint::LocateAll(saved_.path()).value();
    for (const fs::path& path : kept) {
      for (const std::string& name : NamesIn(path).value_or(std::vector<std::string>()))
        counts[name] += checkpoint::IsChainFile(name) ? 1 : 0;
    }
    for (const auto& [name, count] : counts) EXPECT_LT(count, kept.size()) << name;
    EXPECT_LE(kept.size(), 5U);  // One may be about to go.
  }
}

TEST_P(Chains, ASaveIsWholeIfItsParentWasTakenAway) {
  const LargeTable job(GetParam(), 1, LargeTable::SavingEachStep(saved_.path(), 9));
  job.StepUpTo(4);
  fs::rename(job.Checkpoint(), saved_ / "mine");
  job.StepUpTo(5);
  EXPECT_EQ(LengthOfChain(job.Checkpoint()), 0U);
  EXPECT_TRUE(ExportWithState(job.Checkpoint()) == UnbrokenUpTo(5));
}

TEST_P(Chains, HaveWhatATrainerWrites) {
  const std::vector<float> row(LargeTable::kWidth, 77);
  const std::vector<int64_t> id = {4321};
  {
    const LargeTable job(GetParam(), 2, LargeTable::SavingEachStep(saved_.path(), 1));
    job.StepUpTo(3);
    const std::span<const std::byte> bytes = std::as_bytes(std::span(row));
    ASSERT_OK(job.client().map().variables[0].hashing
                  ? job.client().WriteRows(0, id, bytes)
                  : job.client().Write("t", id[0] * LargeTable::kWidth, bytes));
    job.StepUpTo(4);
    EXPECT_GT(LengthOfChain(job.Checkpoint()), 0U);
  }
  const LargeTable job(GetParam(), 1, LargeTable::SavingEachStep(saved_.path(), 1));
  EXPECT_EQ(Rows(job.client(), 0, id), row);
}

TEST(AChain, HasTheRowsThatATrainerHasUpdatedItself) {
  const ScratchFolder saved;
  std::vector<float> rows;
  {
    LargeTable job(LargeTable::kBounded, 1, LargeTable::SavingEachStep(saved.path(), 2));
    job.StepUpTo(3);
    ASSERT_OK(job.client().BeginStep(1));
    ASSERT_OK(dynamic_cast<InnerClient&>(job.client()).Assign(0));
    ASSERT_OK(PushRows(job.client(), 0, {5, 7000}, 123));
    EndStep(job.client());
    rows = job.AllRows();
    job.End();
  }
  ASSERT_EQ(rows[5 * LargeTable::kWidth], 123);
  const LargeTable job(LargeTable::kBounded, 1, LargeTable::SavingEachStep(saved.path(), 2));
  EXPECT_GT(LengthOfChain(job.Checkpoint()), 0U);
  EXPECT_TRUE(job.AllRows() == rows);
}

INSTANTIATE_TEST_SUITE_P(Tables, Chains,
                         ::testing::Values(LargeTable::kHashed, LargeTable::kBounded),
                         [](const auto& each) { return each.index == 0 ? "Hashed" : "Bounded"; });

}  // namespace
}  // namespace blockmap::test
