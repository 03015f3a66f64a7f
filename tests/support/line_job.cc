#include "tests/support/line_job.h"

#include <poll.h>
#include <sys/socket.h>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/log.h"
#include "base/status.h"
#include "tests/support/plans.h"

namespace blockmap::test {
namespace {

FlagValues TranspileFlags(const std::filesystem::path& out) {
  return {{"--startup", FixturePath("line/startup.pb")}, {"--min-block-size", "1"}, {"--out", out}};
}

}  // namespace

std::vector<std::string> CommandLine(std::vector<std::string> words, FlagValues flags,
                                     const FlagValues& usual) {
  flags.insert(usual.begin(), usual.end());
  for (const auto& [flag, value] : flags) {
    if (!value.empty()) words.push_back(flag);
    if (!value.empty() && value != kOn) words.push_back(value);
  }
  return words;
}

LineJob::LineJob() { WriteLine(init_, InitialLine()); }

std::vector<std::string> LineJob::TrainWords(const FlagValues& flags) const {
  FlagValues usual = TranspileFlags(run_);
  usual.insert({{"--pservers", "2"},
                {"--trainers", "2"},
                {"--data", data_},
                {"--batch-size", absl::StrCat(kBatchSize)},
                {"--init", init_}});
  return CommandLine({"train", FixturePath("line/main.pb")}, flags, usual);
}

std::unique_ptr<Process> LineJob::StartEndlessTraining(FlagValues flags) const {
  flags.insert({{"--steps", kEndless}, {"--log-every", "100"}});
  auto train = std::make_unique<Process>(TrainWords(flags));
  EXPECT_TRUE(Logs(*train, "trainer 0: step: ")) << train->ErrSoFar();
  return train;
}

std::string LineJob::RunFile(const std::string& relative) const {
  return ReadFile(run_ / relative).value_or("");
}

void LineJob::Plan(int pservers, int trainers, const FlagValues& flags) {
  ports_ = launcher::ReserveFreePorts(pservers).value();
  trainers_ = trainers;
  FlagValues usual = TranspileFlags(run_);
  usual.insert(
      {{"--pservers", absl::StrJoin(endpoints(), ",")}, {"--trainers", absl::StrCat(trainers)}});
  const Outcome outcome =
      RunBlockmap(CommandLine({"transpile", FixturePath("line/main.pb")}, flags, usual));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
}

Process& LineJob::StartPserver(int index, const FlagValues& flags, const Variables& variables) {
  const FlagValues usual = {{"--index", absl::StrCat(index)}, {"--init", init_}};
  return *(processes_[absl::StrCat("pserver ", index)] =
               std::make_unique<Process>(CommandLine({"pserver", run_}, flags, usual), variables));
}

Process& LineJob::StartTrainer(int rank, const FlagValues& flags, const Variables& variables) {
  const FlagValues usual = {{"--rank", absl::StrCat(rank)},
                            {"--data", data_},
                            {"--init", init_},
                            {"--batch-size", absl::StrCat(kBatchSize)},
                            {"--weights", weights_}};
  return *(processes_[absl::StrCat("trainer ", rank)] =
               std::make_unique<Process>(CommandLine({"trainer", run_}, flags, usual), variables));
}

void LineJob::StartEndlessJob(const FlagValues& flags) {
  for (int j = 0; j < std::ssize(endpoints()); ++j) StartPserver(j, flags);
  FlagValues trainer_flags = flags;
  trainer_flags.insert({"--steps", kEndless});
  for (int i = 0; i < trainers_; ++i) StartTrainer(i, trainer_flags);
  for (const auto& [name, process] : processes_) {
    ASSERT_TRUE(Logs(*process, name + ": step: ")) << process->ErrSoFar();
  }
}

std::unique_ptr<Client> LineJob::ConnectAs(int rank, JobOptions options) const {
  options.plan = run_;
  options.connect_timeout = std::chrono::seconds(60);
  return Client::Connect(options, rank).value();
}

Outcome LineJob::WaitFor(const std::string& name) {
  Outcome outcome = processes_.at(name)->Wait();
  processes_.erase(name);
  return outcome;
}

std::map<std::string, Outcome> LineJob::WaitForAll() {
  std::map<std::string, Outcome> outcomes;
  for (const auto& [name, process] : processes_) outcomes[name] = process->Wait();
  processes_.clear();
  return outcomes;
}

std::map<std::string, Outcome> LineJob::ExpectAllSucceed() {
  std::map<std::string, Outcome> outcomes = WaitForAll();
  for (const auto& [name, outcome] : outcomes) {
    EXPECT_EQ(outcome.status, 0) << name << " logged:\n" << outcome.err;
  }
  return outcomes;
}

void LineJob::ExpectAllFail(const ::testing::Matcher<std::string>& last_line) {
  for (const auto& [name, outcome] : WaitForAll()) {
    EXPECT_EQ(outcome.status, 1) << name;
    EXPECT_THAT(LastLine(outcome.err), last_line) << name;
  }
}

void LineJob::ExpectWeights(const Line& expected) const {
  EXPECT_THAT(ReadLine(weights_), ::testing::Pointwise(::testing::DoubleNear(1e-5), expected));
}

std::string LineJob::Feed(const std::string& name, std::span<const Sample> samples) const {
  const std::filesystem::path path = scratch_ / (name + ".safetensors");
  WriteTensors(path, FeedTensors(samples));
  return path;
}

bool Logs(const Process& process, const std::string& text) {
  return Eventually([&] { return absl::StrContains(process.ErrSoFar(), text); });
}

std::string LastLine(const std::string& log) {
  const absl::string_view lines = absl::StripSuffix(log, "\n");
  return std::string(lines.substr(lines.rfind('\n') + 1));
}

Listener::Listener() { CHECK_EQ(listen(port_.sockets[0].get(), 16), 0); }

bool Listener::WasCalled() const {
  pollfd waiting = {.fd = port_.sockets[0].get(), .events = POLLIN};
  return poll(&waiting, 1, 0) > 0;
}

}  // namespace blockmap::test
