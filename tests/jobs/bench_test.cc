// That `blockmap bench` works, and its trace. No time is judged.
#include <gmock/gmock.h>

#include <csignal>
#include <map>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "runtime/metrics/trace_file.h"
#include "tests/support/process.h"

namespace blockmap::test {
namespace {

using ::testing::HasSubstr;
using Json = nlohmann::json;

TEST(Bench, EveryWorkloadEndsWithTheRightWeightsOverEachTransport) {
  const std::map<std::string, int64_t> bytes = {
      {"big", 2 * (16 << 22)}, {"small", 2 * (200 << 12)}, {"sparse", 8'400 * (2 * (64 + 8))}};
  for (const auto& [workload, expected] : bytes) {
    for (const char* transport : {"auto", "tcp"}) {
      const Outcome outcome =
          RunBlockmap({"bench", "--workload", workload, "--trainers", "2", "--pservers", "2",
                       "--transport", transport, "--steps", "1"});
      ASSERT_EQ(outcome.status, 0) << outcome.err;
      const Json figures = Json::parse(outcome.out);
      EXPECT_GT(figures.at("median_step_ms"), 0);
      EXPECT_NEAR(figures.at("trainer_bytes_per_step").get<double>() / expected, 1, 0.03);
    }
  }
}

TEST(Bench, TheTraceHasEveryStepOfEveryProcessAndReplacesOnlyATrace) {
  const ScratchFolder scratch;
  const std::string file = scratch / "trace.json";
  const std::vector<std::string> words = {"bench",       "--workload", "small",   "--steps", "2",
                                          "--optimizer", "adam",       "--trace", file};
  for (int run = 0; run < 2; ++run) ASSERT_EQ(RunBlockmap(words).status, 0);
  std::map<int, std::string> processes;
  std::map<std::string, int> steps;
  std::map<std::pair<int, int>, int> depths;
  const Json trace = Json::parse(ReadFile(file).value());
  for (const Json& event : trace.at("traceEvents")) {
    const std::string name = event.value("name", "");
    if (name == "process_name") processes[event["pid"]] = event["args"]["name"];
    if (name == "step") ++steps[processes.at(event["pid"])];
    int& depth = depths[{event["pid"], event["tid"]}];
    if (event["ph"] != "M") depth += event["ph"] == "B" ? 1 : -1;
    ASSERT_GE(depth, 0);
  }
  EXPECT_EQ(steps,
            (std::map<std::string, int>{{"pserver 0", 7}, {"trainer 0", 7}, {"trainer 1", 7}}));
  EXPECT_THAT(depths, ::testing::Each(::testing::Pair(::testing::_, 0)));

  ASSERT_TRUE(WriteFile(file, "my notes").ok());
  const Outcome refused = RunBlockmap(words);
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.err, HasSubstr("holds something other than a trace"));
  EXPECT_EQ(ReadFile(file).value(), "my notes");
}

TEST(Bench, AnInterruptedJobLeavesAWholeTrace) {
  const ScratchFolder scratch;
  const std::string file = scratch / "trace.json";
  Process job({"bench", "--steps", "1000", "--trace", file});
  ASSERT_TRUE(Eventually(
      [&] { return ReadFile(file).value_or("").find(R"("step":2})") != std::string::npos; }));
  job.Signal(SIGINT);
  EXPECT_EQ(job.Wait().status, 128 + SIGINT);
  EXPECT_FALSE(Json::parse(ReadFile(file).value()).at("traceEvents").empty());
}

TEST(Bench, ATraceThatIsCutAtAnyByteIsMended) {
  const ScratchFolder scratch;
  const std::string file = scratch / "trace.json";
  ASSERT_EQ(AddTraceLines(file, "\n{\"ts\":1},\n{\"ts\":2}"), absl::OkStatus());
  const size_t first_write = ReadFile(file)->size();
  ASSERT_EQ(AddTraceLines(file, "\n{\"ts\":3},\n{\"ts\":4}"), absl::OkStatus());
  const std::string whole = ReadFile(file).value();
  for (size_t size = first_write; size <= whole.size(); ++size) {
    ASSERT_EQ(WriteFile(file, whole.substr(0, size)), absl::OkStatus());
    ASSERT_EQ(MendTraceFile(file), absl::OkStatus());
    EXPECT_GE(Json::parse(ReadFile(file).value()).at("traceEvents").size(), 2) << size;
  }
}

TEST(Bench, CudaWithoutAGpuIsRefusedBeforeAnythingStarts) {
  const Outcome outcome = Process({"bench", "--device", "cuda"}, {"CUDA_VISIBLE_DEVICES="}).Wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, ::testing::ContainsRegex("--device cuda: .*(no GPU|without CUDA)"));
}

}  // namespace
}  // namespace blockmap::test
