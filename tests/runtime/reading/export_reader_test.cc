#include "blockmap/export_reader.h"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>

#include "runtime/checkpoint/export.h"
#include "tests/runtime/client/large_table.h"
#include "tests/support/refusal.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;

std::vector<float> LookUp(const ExportedStep& step, const std::vector<int64_t>& ids) {
  std::vector<float> rows(ids.size() * LargeTable::kWidth);
  EXPECT_EQ(step.Lookup("t", ids, std::as_writable_bytes(std::span(rows))), absl::OkStatus());
  return rows;
}

class Exports : public ::testing::TestWithParam<const char*> {
 protected:
  Exports() { job_.StepUpTo(2); }

  fs::path Exported(int64_t step, int64_t since = 0, const std::string& rows = "") const {
    const auto of = [&](int64_t each) { return saved_ / absl::StrCat("saved/step-", each); };
    fs::path out = saved_ / absl::StrCat(step, "-", since, rows);
    EXPECT_EQ(checkpoint::Export({of(step), out, false, false, since > 0 ? of(since) : "", rows})
                  .status(),
              absl::OkStatus());
    return out;
  }

  const ScratchFolder saved_;
  const LargeTable job_{GetParam(), 2, LargeTable::SavingEachStep(saved_ / "saved", 99)};
  const std::vector<int64_t> ids_ = LargeTable::AllIds();
};

// The longest delta spans a compaction, and the step at which most hashed keys expire.
TEST_P(Exports, DeltasGiveWhatTheTrainerReads) {
  const auto reader = ExportReader::Open(Exported(2)).value();
  for (const int64_t step : {3, 4, 9, 43, 44}) {
    const std::shared_ptr<const ExportedStep> held = reader->Current();
    const std::vector<float> before = job_.AllRows();
    job_.StepUpTo(step);
    ASSERT_OK(reader->Load(Exported(step, held->step())));
    EXPECT_EQ(reader->Current()->step(), step);
    EXPECT_TRUE(LookUp(*reader->Current(), ids_) == job_.AllRows()) << step;
    EXPECT_TRUE(LookUp(*held, ids_) == before) << step;
  }
  EXPECT_LT(fs::file_size(Exported(4, 3)) * 30, fs::file_size(Exported(4)));
}

TEST_P(Exports, LookupsBesideLoadsSeeOneStepEach) {
  std::vector<int64_t> ids = ids_;
  ids.resize(500);
  std::map<int64_t, std::vector<float>> wanted = {{2, Rows(job_.client(), 0, ids)}};
  std::vector<fs::path> deltas;
  for (int64_t step = 3; step < 12; ++step) {
    job_.StepUpTo(step);
    wanted[step] = Rows(job_.client(), 0, ids);
    deltas.push_back(Exported(step, step - 1));
  }
  const auto reader = ExportReader::Open(Exported(2)).value();
  std::atomic<int> lookups = 0;
  const auto look_up = [&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++lookups) {
      const std::shared_ptr<const ExportedStep> step = reader->Current();
      EXPECT_TRUE(LookUp(*step, ids) == wanted.at(step->step()));
    }
  };
  const std::array threads = {std::jthread(look_up), std::jthread(look_up)};
  for (const fs::path& delta : deltas) {
    for (const int earlier = lookups; lookups < earlier + 3;) std::this_thread::yield();
    ASSERT_OK(reader->Load(delta));
  }
}

TEST_P(Exports, AChildThatIsForkedAmidLoadsCanLookUpAndLoad) {
  const std::array files = {Exported(1), Exported(2, 1)};
  const auto reader = ExportReader::Open(files[0]).value();
  const std::jthread loader([&](const std::stop_token& stop) {
    for (int turn = 1; !stop.stop_requested(); ++turn) ASSERT_OK(reader->Load(files.at(turn % 2)));
  });
  for (int forks = 0; forks < 20; ++forks) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      LookUp(*reader->Current(), {1, 2});
      _exit(reader->Load(files[0]).ok() ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
}

TEST_P(Exports, AFileThatIsRefusedChangesNothing) {
  const auto reader = ExportReader::Open(Exported(2)).value();
  const std::vector<float> rows = job_.AllRows();
  job_.StepUpTo(4);
  EXPECT_THAT(reader->Load(Exported(4, 3)), IsRefusal("from step 3 to step 4, and step 2 is"));
  EXPECT_THAT(Refusal(ExportReader::Open(Exported(4, 3))), HasSubstr("first load a whole export"));

  const std::string whole = *ReadFile(Exported(3, 2));
  std::mt19937 random(0);
  for (int attempt = 0; attempt < 200; ++attempt) {
    std::string damaged = whole;
    const size_t place = random() % (attempt % 2 == 0 ? 1000 : whole.size());
    damaged[place] ^= 0x40;
    if (attempt % 10 == 9) damaged.resize(place);
    ASSERT_OK(WriteFile(saved_ / "damaged", damaged));
    ASSERT_THAT(reader->Load(saved_ / "damaged"), IsRefusal("/damaged'")) << place;
  }

  const ScratchFolder other;
  const LargeTable foreign(absl::StrCat(GetParam(), R"(, "bounds": [0, 0.25])"), 1,
                           LargeTable::SavingEachStep(other / "saved", 9));
  foreign.StepUpTo(3);
  ASSERT_OK(
      checkpoint::Export({other / "saved", other / "delta", false, false, other / "saved/step-2"})
          .status());
  EXPECT_THAT(reader->Load(other / "delta"), IsRefusal("of another run"));
  EXPECT_TRUE(LookUp(*reader->Current(), ids_) == rows);
}

// Rows lie within 3 of zero.
TEST_P(Exports, RowsInFewerBitsAreSmallerAndNear) {
  job_.StepUpTo(3);
  const std::vector<int64_t> ids(ids_.begin(), ids_.begin() + 300);
  for (const auto& [rows, error, share] :
       {std::tuple("float16", 1e-3F, 0.52), {"bfloat16", 8e-3F, 0.52}, {"int8", 12e-3F, 0.28}}) {
    const fs::path base = Exported(2, 0, rows);
    EXPECT_LT(fs::file_size(base), share * static_cast<double>(fs::file_size(Exported(2))));
    const auto reader = ExportReader::Open(base).value();
    ASSERT_OK(reader->Load(Exported(3, 2, rows)));
    const std::vector<float> got = LookUp(*reader->Current(), ids);
    EXPECT_THAT(got, Pointwise(FloatNear(error), Rows(job_.client(), 0, ids))) << rows;
    EXPECT_TRUE(got == LookUp(*ExportReader::Open(Exported(3, 0, rows)).value()->Current(), ids));
  }
}

INSTANTIATE_TEST_SUITE_P(Tables, Exports,
                         ::testing::Values(LargeTable::kHashed, LargeTable::kBounded),
                         [](const auto& each) { return each.index == 0 ? "Hashed" : "Bounded"; });

// In each table, rows start as ones and lose a quarter in a step that has their id. The steps have
// 0 to 9, then 2 to 9, then 2 and 10, and then 3. A key of `t` expires after three steps.
TEST(ExportReader, ReadsTheSamplesOfVersionTwo) {
  const ScratchFolder scratch;
  const fs::path samples = SourcePath("tests/fixtures/formats");
  ASSERT_OK(checkpoint::Export({samples / "chained_checkpoint_v2", scratch / "whole"}).status());
  for (const fs::path& base : {scratch / "whole", samples / "export_int8_v2.safetensors"}) {
    const auto reader = ExportReader::Open(base).value();
    const auto firsts = [&](const std::string& table) {
      const std::array<int64_t, 5> ids = {0, 2, 3, 10, 11};
      std::array<float, 15> rows = {};
      EXPECT_EQ(reader->Current()->Lookup(table, ids, std::as_writable_bytes(std::span(rows))),
                absl::OkStatus());
      return std::vector{rows[0], rows[3], rows[6], rows[9], rows[12]};
    };
    EXPECT_THAT(firsts("t.weight"), ElementsAre(0.75, 0.25, 0.5, 0.75, 1));
    EXPECT_THAT(firsts("u.weight"), ElementsAre(0.75, 0.25, 0.5, 0.75, 1));
    ASSERT_OK(reader->Load(samples / "export_delta_v2.safetensors"));
    EXPECT_THAT(firsts("t.weight"), ElementsAre(1, 0.25, 0.25, 0.75, 1));
    EXPECT_THAT(firsts("u.weight"), ElementsAre(0.75, 0.25, 0.25, 0.75, 1));
  }
}

TEST(ExportReader, AnUnseenKeyReadsAsInTrainingAndAnIdPastABoundedTableIsRefused) {
  const std::vector<int64_t> unseen = {-1, LargeTable::kRows, int64_t{1} << 62};
  for (const char* settings :
       {R"("hashed": true, "initializer": ["normal", 2, 0.5])",
        R"("hashed": true, "initializer": ["uniform", -1, 1], "admit_after": 2)",
        LargeTable::kBounded}) {
    const ScratchFolder saved;
    const LargeTable job(settings, 2, LargeTable::SavingEachStep(saved / "saved", 1));
    job.Step();
    ASSERT_OK(checkpoint::Export({saved / "saved", saved / "out"}).status());
    const auto step = ExportReader::Open(saved / "out").value()->Current();
    std::vector<std::byte> rows(unseen.size() * LargeTable::kWidth * sizeof(float));
    if (job.client().map().variables[0].hashing) {
      EXPECT_TRUE(LookUp(*step, unseen) == Rows(job.client(), 0, unseen)) << settings;
    } else {
      EXPECT_THAT(step->Lookup("t", unseen, rows), IsRefusal("-1"));
    }
    EXPECT_THAT(step->Lookup("t", unseen, {}), IsRefusal("bytes, not 0"));
    EXPECT_THAT(step->Lookup("u", unseen, rows), IsRefusal("'u'"));
  }
}

}  // namespace
}  // namespace blockmap::test
