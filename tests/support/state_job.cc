#include "tests/support/state_job.h"

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "runtime/checkpoint/folder.h"
#include "tests/support/plans.h"

namespace blockmap::test {

std::vector<std::string> StateJob::Words(const std::string& run, const FlagValues& flags) const {
  return CommandLine({"train", FixturePath("every_state/main.pb")}, flags,
                     {{"--startup", FixturePath("every_state/startup.pb")},
                      {"--min-block-size", "1"},
                      {"--pservers", "2"},
                      {"--trainers", "2"},
                      {"--data", data_},
                      {"--batch-size", "5"},
                      {"--shuffle", kOn},
                      {"--steps", "12"},
                      {"--out", scratch_ / run}});
}

std::string StateJob::Train(const std::string& run, const FlagValues& flags) const {
  const Outcome outcome = RunBlockmap(Words(run, flags));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return outcome.err;
}

std::string StateJob::Refused(const std::string& run, const FlagValues& flags) const {
  const Outcome outcome = RunBlockmap(Words(run, flags));
  EXPECT_EQ(outcome.status, 2) << outcome.err;
  return LastLine(outcome.err);
}

std::unique_ptr<Process> StateJob::StartEndless(const std::string& run, FlagValues flags) const {
  flags.insert({{"--steps", kEndless}, {"--log-every", "20"}});
  auto train = std::make_unique<Process>(Words(run, flags));
  EXPECT_TRUE(Logs(*train, "trainer 0: step: ")) << train->ErrSoFar();
  return train;
}

std::string StateJob::WeightBytes(const std::string& run) const {
  return ReadFile(scratch_ / run / "weights.safetensors").value();
}

std::string StateJob::WeightBytesAfter(int64_t steps, FlagValues flags) const {
  flags.insert({{"--steps", absl::StrCat(steps)}, {"--pservers", "1"}, {"--no-checkpoints", kOn}});
  Train("unbroken", flags);
  return WeightBytes("unbroken");
}

std::vector<int64_t> StateJob::SavedSteps(const std::string& run) const {
  std::vector<int64_t> steps;
  const auto labels = checkpoint::List(scratch_ / run / "checkpoints").value();
  steps.reserve(labels.size());
  for (const checkpoint::Label& label : labels) steps.push_back(label.step);
  return steps;
}

}  // namespace blockmap::test
