// Real jobs that write a profile, and that are planned with one.
#include "plan/profile.h"

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "plan/figures.h"
#include "tests/support/job_metrics.h"
#include "tests/support/line_job.h"

namespace blockmap::test {
namespace {

using ::testing::HasSubstr;

class ProfiledJob : public LineJob {
 protected:
  static constexpr int64_t kSamples = 600;
  static constexpr int64_t kFirstUser = 700'000;
  static constexpr int64_t kUserSpacing = 64;

  // Every batch is the same: users from a narrow range, and three items.
  ProfiledJob() {
    std::vector<int64_t> users;
    std::vector<int64_t> items;
    for (int64_t sample = 0; sample < kSamples; ++sample) {
      users.push_back(kFirstUser + sample * kUserSpacing);
      items.push_back(sample % 3);
    }
    WriteTensors(
        clicks_,
        {{"user", proto::VarType::INT64, {kSamples, 1}, BytesOf(users)},
         {"item", proto::VarType::INT64, {kSamples, 1}, BytesOf(items)},
         {"clicked", proto::VarType::FP32, {kSamples, 1}, BytesOf(std::vector(kSamples, 1.F))}});
  }

  Outcome TrainClicks(const FlagValues& flags) const {
    return RunBlockmap(CommandLine({"train", SourcePath("examples/click_model/main.pb")}, flags,
                                   {{"--startup", SourcePath("examples/click_model/startup.pb")},
                                    {"--pservers", "3"},
                                    {"--trainers", "2"},
                                    {"--data", clicks_},
                                    {"--batch-size", absl::StrCat(kSamples)},
                                    {"--steps", "5"},
                                    {"--no-checkpoints", kOn},
                                    {"--out", run_}}));
  }

  std::vector<double> MeasuredBytesInAStep() const {
    std::vector<double> bytes(3);
    for (int j = 0; j < 3; ++j) {
      const nlohmann::json last = ReadEvents(run_, absl::StrCat("pserver_", j)).back();
      for (const char* way : {"bytes_in", "bytes_out"}) {
        for (const nlohmann::json& each : last.at(way)) bytes[j] += each.get<double>() / 5;
      }
    }
    return bytes;
  }

  // For each trainer and step, in the ranges that reach into [first, end).
  double Touches(const std::string& table, int64_t first, int64_t end) const {
    const Profile profile = ParseProfile(ReadFile(profile_).value()).value();
    double touches = 0;
    for (const RangeRate& range : profile.at(table)) {
      if (range.end_row > first && range.first_row < end) touches += range.touches;
    }
    return touches;
  }

  const std::filesystem::path clicks_ = scratch_ / "clicks.safetensors";
  const std::filesystem::path profile_ = scratch_ / "profile.jsonl";
};

TEST_F(ProfiledJob, TheNextRunHasEvenTrafficAndTheSameWeights) {
  ASSERT_EQ(TrainClicks({{"--write-profile", profile_}}).status, 0);
  EXPECT_NEAR(Touches("user_table", 0, 1'000'000), kSamples, 1e-6)
      << "half a batch, there and back";
  EXPECT_NEAR(Touches("user_table", kFirstUser, kFirstUser + kSamples * kUserSpacing), kSamples,
              1e-6);
  EXPECT_NEAR(Touches("item_table", 0, 3), 2 * 3, 1e-6);
  const std::string weights = RunFile("weights.safetensors");
  const double busiest = std::ranges::max(MeasuredBytesInAStep());

  const Outcome outcome =
      TrainClicks({{"--profile", profile_}, {"--previous", run_}, {"--write-profile", profile_}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr("of parameters move"));
  EXPECT_TRUE(RunFile("weights.safetensors") == weights);
  EXPECT_NEAR(Touches("user_table", 0, 1'000'000), kSamples, 1e-6) << "the profile is replaced";
  const Balance balance = BalanceOf(ReadBlockMap(run_).value());
  const std::vector<double> measured = MeasuredBytesInAStep();
  EXPECT_LT(balance.traffic_imbalance, 1.03);
  EXPECT_LT(std::ranges::max(measured), 0.6 * busiest);
  for (int j = 0; j < 3; ++j) {
    // Headers and the first values are not in the map's figure.
    EXPECT_NEAR(measured[j] / static_cast<double>(balance.pservers[j].traffic_bytes), 1.05, 0.1)
        << j;
  }
}

TEST_F(ProfiledJob, AsyncStepsAndHashedKeysCountAlike) {
  const Outcome outcome = TrainClicks({{"--write-profile", profile_},
                                       {"--mode", "async"},
                                       {"--hashed", "user_table"},
                                       {"--transport", "tcp"}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_NEAR(Touches("user_table", 0, Hashing::kShards), kSamples, 1e-6);
  EXPECT_NEAR(Touches("item_table", 0, 3), 2 * 3, 1e-6);
}

TEST_F(ProfiledJob, AnotherFileIsNotOverwritten) {
  const std::string before = ReadFile(data_).value();
  const Outcome outcome = Train({{"--write-profile", data_}});
  EXPECT_NE(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr("holds something other than a profile"));
  EXPECT_EQ(ReadFile(data_).value(), before);
}

}  // namespace
}  // namespace blockmap::test
