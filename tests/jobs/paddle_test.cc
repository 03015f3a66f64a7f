// Jobs held against what one Paddle process computed: tests/fixtures/references.
#include <cmath>
#include <cstring>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "runtime/tensors/safetensors.h"
#include "tests/support/job_metrics.h"
#include "tests/support/line_job.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using ::testing::DoubleNear;
using ::testing::Pointwise;

constexpr int kReferenceBatch = 8;

fs::path ReferencePath(const std::string& name) {
  return SourcePath("tests/fixtures/references/" + name);
}

std::vector<std::string> ReferenceNames() {
  std::set<std::string> names;
  for (const auto& folder : fs::directory_iterator(ReferencePath(""))) {
    names.insert(folder.path().filename());
  }
  return {names.begin(), names.end()};
}

template <typename T>
std::vector<double> Widened(std::span<const std::byte> bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return {values.begin(), values.end()};
}

std::vector<double> Values(const StoredTensor& tensor) {
  if (tensor.dtype == proto::VarType::INT64) return Widened<int64_t>(tensor.bytes);
  return tensor.dtype == proto::VarType::FP64 ? Widened<double>(tensor.bytes)
                                              : Widened<float>(tensor.bytes);
}

// NaN counts as infinite.
double LargestDifference(const StoredTensor& a, const StoredTensor& b) {
  const std::vector<double> left = Values(a);
  const std::vector<double> right = Values(b);
  double largest = 0;
  for (size_t k = 0; k < left.size(); ++k) {
    const double difference = std::abs(left[k] - right.at(k));
    largest = std::max(largest, std::isnan(difference) ? HUGE_VAL : difference);
  }
  return largest;
}

class PaddleJob : public ::testing::Test {
 protected:
  // Three trainers share a batch unevenly, and every parameter is cut if it can be.
  void Train(const std::string& reference, const FlagValues& flags = {}) {
    reference_ = ReferencePath(reference);
    const Outcome outcome =
        RunBlockmap(CommandLine({"train", reference_ / "main.pb"}, flags,
                                {{"--startup", reference_ / "startup.pb"},
                                 {"--pservers", "3"},
                                 {"--trainers", "3"},
                                 {"--min-block-size", "1"},
                                 {"--data", reference_ / "feed.safetensors"},
                                 {"--init", reference_ / "initial.safetensors"},
                                 {"--batch-size", absl::StrCat(kReferenceBatch)},
                                 {"--log-every", "1"},
                                 {"--start-over", kOn},
                                 {"--out", run_}}));
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }

  TensorFile Paddles(const std::string& file) const {
    return TensorFile::Open(reference_ / (file + ".safetensors")).value();
  }

  void ExpectPaddlesWeights() const {
    const TensorFile initial = Paddles("initial");
    const TensorFile expected = Paddles("final");
    const TensorFile trained = TensorFile::Open(weights_).value();
    ASSERT_FALSE(expected.tensors().empty());
    for (const auto& [name, want] : expected.tensors()) {
      const StoredTensor& got = trained.tensors().at(name);
      ASSERT_EQ(got.dtype, want.dtype) << name;
      ASSERT_EQ(got.shape, want.shape) << name;
      const double tolerance = want.dtype == proto::VarType::FP64 ? 1e-12 : 2e-6;
      EXPECT_LE(LargestDifference(got, want), tolerance) << name;
      EXPECT_GT(LargestDifference(initial.tensors().at(name), want), 1000 * tolerance)
          << name << " moves too little to show a fault";
    }
  }

  // One figure from every step of a process.
  std::vector<double> Logged(const std::string& process, const std::string& key) const {
    std::vector<double> figures;
    for (const Json& event : ReadEvents(run_, process)) figures.push_back(event.at(key));
    return figures;
  }

  void ExpectPaddlesRates(const std::vector<std::string>& processes) const {
    const std::vector<double> rates = Values(Paddles("steps").tensors().at("rate"));
    for (const std::string& process : processes) {
      EXPECT_THAT(Logged(process, "lr"), Pointwise(DoubleNear(1e-8), rates)) << process;
    }
  }

  std::set<int> Owners(const std::string& parameter) const {
    std::set<int> owners;
    const BlockMap map = ReadBlockMap(run_).value();
    for (const Variable& variable : map.variables) {
      if (variable.name != parameter) continue;
      for (const Block& block : variable.blocks) owners.insert(block.pserver);
    }
    return owners;
  }

  ScratchFolder scratch_;
  const fs::path run_ = scratch_ / "run";
  const fs::path weights_ = run_ / "weights.safetensors";
  fs::path reference_;
};

std::string OwnName(const ::testing::TestParamInfo<std::string>& info) { return info.param; }

class Reference : public PaddleJob, public ::testing::WithParamInterface<std::string> {};

TEST_P(Reference, IsReproducedWithTheSameBitsOnOneAndThreePservers) {
  ASSERT_NO_FATAL_FAILURE(Train(GetParam(), {{"--pservers", "1"}}));
  ExpectPaddlesWeights();
  const std::vector<double> expected_losses = Values(Paddles("steps").tensors().at("loss"));
  std::vector<double> losses(expected_losses.size());
  for (const char* trainer : {"trainer_0", "trainer_1", "trainer_2"}) {
    for (const Json& event : ReadEvents(run_, trainer)) {
      losses.at(event.at("step").get<size_t>() - 1) +=
          event.at("loss").get<double>() * event.at("samples").get<double>() / kReferenceBatch;
    }
  }
  EXPECT_THAT(losses, Pointwise(DoubleNear(1e-5), expected_losses));

  const std::string on_one = ReadFile(weights_).value();
  ASSERT_NO_FATAL_FAILURE(Train(GetParam()));
  EXPECT_TRUE(ReadFile(weights_).value() == on_one);
}

INSTANTIATE_TEST_SUITE_P(, Reference, ::testing::ValuesIn(ReferenceNames()), OwnName);

TEST_F(PaddleJob, AStaircaseAdvancesOnceAStepInEveryProcess) {
  ASSERT_NO_FATAL_FAILURE(Train("staircase", {{"--pservers", "2"}, {"--trainers", "2"}}));
  ExpectPaddlesRates({"pserver_0", "pserver_1", "trainer_0", "trainer_1"});
  ExpectPaddlesWeights();
}

TEST_F(PaddleJob, AsyncPserversEachPassABoundaryAfterThatManyPushes) {
  ASSERT_NO_FATAL_FAILURE(
      Train("boundary", {{"--mode", "async"}, {"--trainers", "2"}, {"--steps", "20"}}));
  ExpectPaddlesRates({"pserver_0", "pserver_1", "pserver_2"});
}

TEST_F(PaddleJob, OneAsyncTrainerEqualsOneProcess) {
  for (const char* reference : {"dense", "sparse_v2", "clips_and_decays", "global_norm"}) {
    SCOPED_TRACE(reference);
    ASSERT_NO_FATAL_FAILURE(Train(reference, {{"--mode", "async"}, {"--trainers", "1"}}));
    ExpectPaddlesWeights();
  }
}

TEST_F(PaddleJob, AGlobalNormSpansWholeParametersOnDifferentPservers) {
  ASSERT_NO_FATAL_FAILURE(Train("global_norm", {{"--trainers", "2"}, {"--min-block-size", ""}}));
  ASSERT_EQ(Owners("v").size(), 1);
  ASSERT_NE(Owners("v"), Owners("w"));
  ExpectPaddlesWeights();
}

TEST_F(PaddleJob, TwoDistributedTablesAreBothShardedAndKeepAdam) {
  ASSERT_NO_FATAL_FAILURE(Train("distributed_tables_v2"));
  for (const char* table : {"users", "items"}) EXPECT_GT(Owners(table).size(), 1) << table;
  ExpectPaddlesWeights();
}

class Lookup : public PaddleJob, public ::testing::WithParamInterface<std::string> {
 protected:
  // How many rows each step of a lone trainer touches.
  std::vector<double> DistinctIds() const {
    const TensorFile feed = Paddles("feed");
    const std::vector<double> ids = Values(feed.tensors().at("ids"));
    const int64_t step_ids = kReferenceBatch * feed.tensors().at("ids").shape.back();
    std::vector<double> counts;
    for (auto first = ids.begin(); first != ids.end(); first += step_ids) {
      counts.push_back(static_cast<double>(std::set(first, first + step_ids).size()));
    }
    return counts;
  }
};

TEST_P(Lookup, MovesEachTouchedRowOnceAStepEarlyAndNoOther) {
  constexpr double kRowBytes = 16 * sizeof(float);
  constexpr double kIdBytes = sizeof(int64_t);
  for (const char* transport : {"auto", "tcp"}) {
    SCOPED_TRACE(transport);
    ASSERT_NO_FATAL_FAILURE(
        Train(GetParam(), {{"--pservers", "1"}, {"--trainers", "1"}, {"--transport", transport}}));
    ExpectPaddlesWeights();
    const std::vector<double> rows = DistinctIds();
    const std::vector<double> in = Logged("trainer_0", "bytes_in");
    const std::vector<double> out = Logged("trainer_0", "bytes_out");
    ASSERT_EQ(in.size(), rows.size());
    // A step sends the gradients of its own rows, and asks for the rows of the next.
    for (size_t step = 1; step < rows.size(); ++step) {
      SCOPED_TRACE(step);
      const double next_rows = step + 1 < rows.size() ? rows[step + 1] : 0;
      const double sent = rows[step] * (kRowBytes + kIdBytes) + next_rows * kIdBytes;
      EXPECT_THAT(in[step] - in[step - 1] - next_rows * kRowBytes, DoubleNear(256, 256));
      EXPECT_THAT(out[step] - out[step - 1] - sent, DoubleNear(256, 256));
    }
    EXPECT_LT(in[0], 200 * kRowBytes / 2) << "it pulled the whole table";
  }
}

INSTANTIATE_TEST_SUITE_P(, Lookup, ::testing::Values("lookup_table", "lookup_table_v2"), OwnName);

}  // namespace
}  // namespace blockmap::test
