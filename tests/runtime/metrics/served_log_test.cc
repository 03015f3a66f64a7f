// What a real pserver logs of the steps that a client takes.
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "base/files.h"
#include "runtime/client/connect.h"
#include "tests/runtime/client/calls.h"
#include "tests/support/served_plan.h"

namespace blockmap::test {
namespace {

using Json = nlohmann::json;

class ServedLog : public ::testing::TestWithParam<Mode> {
 protected:
  // The model has a weight, and a table whose own rate is 0.25.
  void SetUp() override {
    std::ofstream(scratch_ / "tables.json") << R"({"tables": {"t": {"learning_rate": 0.25}}})";
    PserverOptions pserver;
    pserver.log_every = 1;
    pserver.metrics = scratch_ / "metrics";
    TranspileOptions options = {.pservers = "1", .mode = GetParam()};
    options.table_config = scratch_ / "tables.json";
    plan_.emplace(ModelPrograms({{{.name = "w", .shape = {4}},
                                  {.name = "t", .shape = {4, 2}, .is_table = true}}}),
                  options, Transport::kAuto, pserver);
    client_ = ConnectOnTerms(plan_->job(), 0, {}).value();
    ASSERT_OK(client_->SetLearningRate(0.5));
  }

  void Push(bool weight, bool table) {
    const int w = client_->Find("w").value();
    const int t = client_->Find("t").value();
    ASSERT_OK(weight ? client_->Push(w) : client_->Skip(w));
    ASSERT_OK(table ? PushRows(*client_, t, {1}, 1) : client_->Skip(t));
    EndStep(*client_);
  }

  // Ends the job. A figure that a step's line lacks is null.
  Json ByStep(const std::string& figure) {
    EXPECT_EQ(client_->Close(), absl::OkStatus());
    if (!std::exchange(has_ended_, true)) {
      EXPECT_EQ(plan_->Outcome(), absl::OkStatus());
    }
    const std::vector<std::string> lines =
        absl::StrSplit(ReadFile(scratch_ / "metrics").value(), '\n', absl::SkipEmpty());
    Json figures = Json::array();
    for (const std::string& line : lines) figures.push_back(Json::parse(line)[figure]);
    return figures;
  }

  ScratchFolder scratch_;
  std::optional<ServedPlan> plan_;
  std::unique_ptr<InnerClient> client_;
  bool has_ended_ = false;
};

TEST_P(ServedLog, HasTheRatesOfWhatEachStepUpdated) {
  for (const bool weight : {true, false}) {
    for (const bool table : {true, false}) {
      ASSERT_OK(client_->BeginStep(1));
      Push(weight, table);
    }
  }
  ASSERT_OK(client_->BeginStep(0));
  EndStep(*client_);
  EXPECT_EQ(ByStep("lr"), Json::parse("[0.5, 0.5, 0.25, null, null]"));
  EXPECT_EQ(ByStep("lrs"), Json::parse("[[0.5, 0.25], null, null, null, null]"));
}

TEST_P(ServedLog, HasNoSpeedOfSamplesThatWereNotCounted) {
  ASSERT_OK(client_->BeginUncountedStep());
  Push(true, true);
  ASSERT_OK(client_->BeginStep(7));
  Push(true, true);
  EXPECT_EQ(ByStep("samples"), Json::parse("[null, 7]"));
  EXPECT_TRUE(ByStep("ips").at(0).is_null());
  EXPECT_GT(ByStep("ips").at(1).get<double>(), 0);
}

INSTANTIATE_TEST_SUITE_P(, ServedLog, ::testing::Values(Mode::kSync, Mode::kAsync),
                         [](const auto& info) { return info.index == 0 ? "Sync" : "Async"; });

}  // namespace
}  // namespace blockmap::test
