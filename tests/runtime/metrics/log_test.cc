#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "base/files.h"
#include "runtime/memory/usage.h"
#include "runtime/metrics/figures.h"
#include "runtime/metrics/pserver_log.h"
#include "runtime/metrics/trainer_log.h"
#include "tests/support/locations.h"
#include "tests/support/refusal.h"

namespace blockmap::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;

template <typename Action>
std::vector<std::string> Logged(const Action& action) {
  ::testing::internal::CaptureStderr();
  action();
  return absl::StrSplit(::testing::internal::GetCapturedStderr(), '\n', absl::SkipEmpty());
}

std::vector<nlohmann::json> JsonLines(const std::filesystem::path& path) {
  const std::vector<std::string> lines =
      absl::StrSplit(ReadFile(path).value(), '\n', absl::SkipEmpty());
  std::vector<nlohmann::json> objects;
  objects.reserve(lines.size());
  for (const std::string& line : lines) objects.push_back(nlohmann::json::parse(line));
  return objects;
}

TEST(LogFigures, AnAverageOfNothingIsZero) {
  Averager speed;
  EXPECT_EQ(speed.Mean(), 0);
  speed.Add(64, 0);
  EXPECT_EQ(speed.Mean(), 0);
  speed.Add(36, 4);
  EXPECT_EQ(speed.Mean(), 25);
}

TEST(LogFigures, TheEtaNeitherWrapsNorGoesNegative) {
  EXPECT_EQ(ClockText(EtaSeconds(60, 0.366)), "00:00:21");
  EXPECT_EQ(ClockText(EtaSeconds(3725, 1)), "01:02:05");
  EXPECT_EQ(ClockText(EtaSeconds(25, 3600)), "25:00:00");
  EXPECT_EQ(ClockText(EtaSeconds(1000, 3600)), "1000:00:00");
  EXPECT_EQ(EtaSeconds(-5, 2), 0);
  EXPECT_EQ(EtaSeconds(-5, -2), 0);
  EXPECT_EQ(EtaSeconds(5, NAN), 0);
  EXPECT_GT(EtaSeconds(INT64_MAX, 1e9), 0);
}

TEST(LogFigures, MegabytesAreBinaryAndRoundedDown) {
  EXPECT_EQ(Megabytes((2 << 20) - 1), 1);
  EXPECT_EQ(Megabytes(int64_t{5} << 30), 5120);
}

TEST(LogFigures, PeaksOutliveTheMemory) {
  constexpr int64_t kBytes = 64 << 20;
  const int64_t before = PeakTensorBytes();
  CountTensorBytes(before + kBytes);
  CountTensorBytes(-before - kBytes);
  EXPECT_GE(PeakTensorBytes(), before + kBytes);
  EXPECT_EQ(std::string(kBytes, 'x').find('y'), std::string::npos);
  EXPECT_GE(PeakResidentBytes(), kBytes);
}

TEST(TrainerLog, GivesMeansSinceTheLastLineInTextAndJson) {
  const ScratchFolder scratch;
  const auto log = TrainerLog::Open("trainer 1", 2, 100, scratch / "m").value();
  const auto lines = Logged([&] {
    log->Record({1, 0.5, 1.0, 0.25, 0.125, 30, {10, 20}});
    log->Record({2, 0.001, 5.0, 0.75, 0.0, 10, {30, 40}});
    log->Record({3, 0.001, 0.5, 4.0, 1.0, 8, {50, 60}});
    log->Flush();
    log->Flush();
  });
  EXPECT_THAT(
      lines, ElementsAre(MatchesRegex("[^ ]+ trainer 1: step: 2/100, lr: 0.001000, loss: 2.000000, "
                                      "batch_cost: 0.50000 s, reader_cost: 0.06250 s, "
                                      "ips: 40.00 samples/s, eta: 00:00:49, "
                                      "max_mem_reserved: [0-9]+ MB, max_mem_allocated: [0-9]+ MB"),
                         HasSubstr("step: 3/100, lr: 0.001000, loss: 0.500000, batch_cost: "
                                   "4.00000 s, reader_cost: 1.00000 s, ips: 2.00 samples/s")));
  const auto objects = JsonLines(scratch / "m");
  ASSERT_EQ(objects.size(), 2);
  nlohmann::json first = objects[0];
  EXPECT_EQ(first["max_mem_allocated_mb"], Megabytes(PeakTensorBytes()));
  for (const char* key : {"time", "max_mem_reserved_mb", "max_mem_allocated_mb"}) {
    EXPECT_EQ(first.erase(key), 1) << key;
  }
  EXPECT_EQ(first, nlohmann::json::parse(R"({
      "event": "step", "role": "trainer 1", "step": 2, "total_steps": 100, "lr": 0.001, "loss": 2,
      "batch_cost": 0.5, "reader_cost": 0.0625, "ips": 40, "eta_seconds": 49, "samples": 40,
      "bytes_in": 40, "bytes_out": 30})"));
}

TEST(TrainerLog, LeavesOutWhatIsNotKnown) {
  const auto log = TrainerLog::Open("trainer 0", 1, 1, "").value();
  EXPECT_THAT(Logged([&] { log->Record({.step = 2, .loss = NAN}); }),
              ElementsAre(HasSubstr("step: 2/1, batch_cost: 0.00000 s, reader_cost: 0.00000 s, "
                                    "eta: 00:00:00")));
}

TEST(TrainerLog, ASmallRateDoesNotReadAsZero) {
  const auto log = TrainerLog::Open("trainer 0", 1, 1, "").value();
  EXPECT_THAT(Logged([&] {
                log->Record({1, 2.5e-7, 1, 400, 0, 1});
              }),
              ElementsAre(MatchesRegex(".* lr: 0.000000250, .* ips: 0.00250 samples/s, .*")));
}

TEST(TrainerLog, AnEvaluationFollowsThePendingSteps) {
  const ScratchFolder scratch;
  const auto log = TrainerLog::Open("trainer 0", 10, 3, scratch / "m").value();
  const auto lines = Logged([&] {
    log->Record({.step = 3});
    log->RecordEvaluation(3, 360, std::array{Metric{"loss", NAN}, Metric{"accuracy", 0.975}});
  });
  EXPECT_THAT(lines, ElementsAre(HasSubstr("step: 3/3"),
                                 HasSubstr("evaluation after step 3, eval_samples: 360, "
                                           "eval_loss: nan, eval_accuracy: 0.975000")));
  const nlohmann::json object = JsonLines(scratch / "m").at(1);
  EXPECT_TRUE(object.at("eval_loss").is_null());
  EXPECT_EQ(object.at("eval_accuracy"), 0.975);
}

TEST(TrainerLog, RefusesAFileItCannotOpenAndOutlivesOneThatFills) {
  const ScratchFolder scratch;
  EXPECT_THAT(Refusal(TrainerLog::Open("trainer 0", 1, 1, scratch / "no/m")), HasSubstr("no/m"));
  const auto log = TrainerLog::Open("trainer 0", 1, 2, "/dev/full").value();
  EXPECT_THAT(Logged([&] {
                log->Record({.step = 1});
                log->Record({.step = 2});
              }),
              ElementsAre(HasSubstr("step: 1/2"), HasSubstr("cannot write '/dev/full'"),
                          HasSubstr("step: 2/2")));
}

TEST(PserverLog, GivesBytesAndWaitingByTrainer) {
  const ScratchFolder scratch;
  const auto log = PserverLog::Open("pserver 0", 2, scratch / "m").value();
  const std::array totals = {TrainerTotals{100, 200, 0.5}, TrainerTotals{300, 400, 2.25}};
  EXPECT_THAT(Logged([&] {
                log->Record({1, 1.0, 10, std::array{0.1}, totals});
                log->Record({2, 3.0, 30, std::array{0.1}, totals});
                log->Flush();
              }),
              ElementsAre(HasSubstr("pserver 0: step: 2, lr: 0.100000, batch_cost: 2.00000 s, ips: "
                                    "10.00 samples/s, bytes_in: [100 300], bytes_out: [200 400], "
                                    "waited: [0.500 2.250] s, max_mem_reserved: ")));
  EXPECT_EQ(JsonLines(scratch / "m").at(0).at("waited"), nlohmann::json({0.5, 2.25}));
}

TEST(PserverLog, GivesTheRatesOfTheLastUpdateAndLeavesOutWhatIsNotKnown) {
  const ScratchFolder scratch;
  const auto log = PserverLog::Open("pserver 0", 2, scratch / "m").value();
  EXPECT_THAT(Logged([&] {
                log->Record({1, 1.0, std::nullopt, std::array{0.01, 0.05}});
                log->Record({2, 1.0, 0});
                log->Record({3, 1.0, 0});
                log->Flush();
              }),
              ElementsAre(HasSubstr("step: 2, lr: 0.010000, lrs: [0.010000 0.050000], "
                                    "batch_cost: 1.00000 s, bytes_in"),
                          HasSubstr("step: 3, batch_cost: 1.00000 s, ips: 0.00 samples/s")));
  const std::vector<nlohmann::json> objects = JsonLines(scratch / "m");
  EXPECT_FALSE(objects.at(0).contains("ips") || objects.at(0).contains("samples"));
  EXPECT_FALSE(objects.at(1).contains("lr"));
}

}  // namespace
}  // namespace blockmap::test
