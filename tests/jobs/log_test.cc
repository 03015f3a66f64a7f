// The training log of a real job, as people and tools read it.
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "tests/support/job_metrics.h"
#include "tests/support/line_job.h"

namespace blockmap::test {
namespace {

using Json = nlohmann::json;
using ::testing::ElementsAre;
using ::testing::MatchesRegex;

class JobLog : public LineJob {
 protected:
  void SetUp() override {
    const Outcome outcome = Train({{"--log-every", "4"}, {"--eval-data", data_}});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }

  std::vector<std::string> StepLines(const std::string& log) const {
    std::vector<std::string> lines = absl::StrSplit(RunFile("log/" + log), '\n');
    std::erase_if(lines, [](const auto& line) { return !absl::StrContains(line, ": step: "); });
    return lines;
  }
};

TEST_F(JobLog, LinesHaveTheirFormatAndTheFiguresOfTheJsonLines) {
  const std::vector<std::string> lines = StepLines("workerlog.0");
  const std::vector<Json> events = ReadEvents(run_, "trainer_0");
  ASSERT_EQ(lines.size(), 3);
  ASSERT_EQ(events.size(), 3);
  for (int n = 0; n < 3; ++n) {
    const Json& event = events[n];
    const auto real = [&](const char* key) { return event.at(key).get<double>(); };
    EXPECT_THAT(lines[n],
                MatchesRegex(absl::StrFormat(
                    "[-0-9]{10}T[:.0-9]{12}Z trainer 0: step: %d/11, lr: 0.100000, loss: %.6f, "
                    "batch_cost: %.5f s, reader_cost: %.5f s, ips: %.2f samples/s, "
                    "eta: 00:00:[0-9]{2}, max_mem_reserved: %.0f MB, max_mem_allocated: 0 MB",
                    std::min(4 * n + 4, 11), real("loss"), real("batch_cost"), real("reader_cost"),
                    real("ips"), real("max_mem_reserved_mb"))));
    EXPECT_GT(real("batch_cost"), real("reader_cost"));
    EXPECT_NEAR(real("ips") * real("batch_cost") * (n < 2 ? 4 : 3), real("samples"), 1e-6);
    EXPECT_THAT(real("max_mem_reserved_mb"),
                ::testing::AllOf(::testing::Gt(1), ::testing::Lt(2000)));
  }
  EXPECT_THAT(StepLines("serverlog.1").back(),
              MatchesRegex(".*Z pserver 1: step: 11, lr: 0.100000, batch_cost: [0-9.]+ s, "
                           "ips: [0-9.]+ samples/s, bytes_in: \\[[0-9]+ [0-9]+\\], "
                           "bytes_out: \\[[0-9]+ [0-9]+\\], waited: \\[[0-9.]+ [0-9.]+\\] s, "
                           "max_mem_reserved: [0-9]+ MB, max_mem_allocated: 0 MB"));
}

TEST_F(JobLog, LossesSamplesAndBytesAreTheJobsOwn) {
  Line line = InitialLine();
  double loss = 0;
  for (int step = 0; step < 4; ++step) {
    loss += Descend(line, std::span(samples_).subspan(step * kBatchSize, kBatchSize)) / 4;
  }
  const auto first_loss = [&](const std::string& trainer) {
    return ReadEvents(run_, trainer).at(0).at("loss").get<double>();
  };
  EXPECT_NEAR((first_loss("trainer_0") + first_loss("trainer_1")) / 2, loss, 1e-5);

  line = LineAfterEpoch(samples_, kBatchSize);
  const std::vector<Json> evaluations = ReadEvents(run_, "trainer_0", "evaluation");
  ASSERT_EQ(evaluations.size(), 1);
  EXPECT_NEAR(evaluations[0].at("eval_loss").get<double>(), Descend(line, samples_), 1e-5);

  int64_t bytes_in = 0;
  for (const std::string pserver : {"pserver_0", "pserver_1"}) {
    std::vector<int64_t> samples;
    for (const Json& event : ReadEvents(run_, pserver)) samples.push_back(event.at("samples"));
    EXPECT_THAT(samples, ElementsAre(48, 48, 25));
    bytes_in += ReadEvents(run_, pserver).at(0).at("bytes_in").at(0).get<int64_t>();
  }
  EXPECT_GE(bytes_in, 4 * (kLineFeatures + 1) * int64_t{sizeof(float)});
}

}  // namespace
}  // namespace blockmap::test
