// Jobs of real processes that train the fixture `line`.
#pragma once

#include <gmock/gmock.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "blockmap/client.h"
#include "launcher/job/ports.h"
#include "tests/support/line.h"
#include "tests/support/process.h"

namespace blockmap::test {

// Replace a command's usual flags. An empty value leaves the flag out, and kOn gives it bare.
using FlagValues = std::map<std::string, std::string>;
inline constexpr const char* kOn = "<on>";
inline constexpr const char* kEndless = "1000000000";  // For --steps.

std::vector<std::string> CommandLine(std::vector<std::string> words, FlagValues flags,
                                     const FlagValues& usual = {});

// Unless flags say otherwise, a job makes one pass over `samples_`, starting from InitialLine.
class LineJob : public ::testing::Test {
 protected:
  static constexpr int kBatchSize = 12;
  using Variables = std::vector<std::string>;

  LineJob();

  // `blockmap train` into `run_`, on two pservers that each own a part of the weights and two
  // trainers.
  std::vector<std::string> TrainWords(const FlagValues& flags = {}) const;
  Outcome Train(const FlagValues& flags = {}) const { return RunBlockmap(TrainWords(flags)); }
  // Returns once every trainer has taken a step.
  std::unique_ptr<Process> StartEndlessTraining(FlagValues flags = {}) const;
  std::string RunFile(const std::string& relative) const;

  // Writes a plan to `run_`, on free ports, for processes that are started by hand.
  void Plan(int pservers, int trainers, const FlagValues& flags = {});
  const std::vector<std::string>& endpoints() const { return ports_->endpoints; }
  // These add a process to `processes_`, as "pserver 0" or "trainer 1".
  Process& StartPserver(int index, const FlagValues& flags = {}, const Variables& variables = {});
  Process& StartTrainer(int rank, const FlagValues& flags = {}, const Variables& variables = {});
  // Starts all of the plan's processes, and returns once every trainer has taken a step.
  void StartEndlessJob(const FlagValues& flags = {});
  // A trainer inside the test, which is as slow as the test makes it.
  std::unique_ptr<Client> ConnectAs(int rank, JobOptions options = {}) const;

  // These take processes out of `processes_` as they end.
  Outcome WaitFor(const std::string& name);
  std::map<std::string, Outcome> WaitForAll();
  std::map<std::string, Outcome> ExpectAllSucceed();
  void ExpectAllFail(const ::testing::Matcher<std::string>& last_line);

  void ExpectWeights(const Line& expected) const;
  void ExpectWeightsOfOneProcess() const { ExpectWeights(LineAfterEpoch(samples_, kBatchSize)); }
  // Writes a feed, and returns its path.
  std::string Feed(const std::string& name, std::span<const Sample> samples) const;

  ScratchFolder scratch_;
  const std::filesystem::path run_ = scratch_ / "run";
  const std::filesystem::path weights_ = run_ / "weights.safetensors";
  const std::filesystem::path init_ = scratch_ / "init.safetensors";
  // Ten whole batches and a short one, which has fewer samples than there are trainers.
  const std::vector<Sample> samples_ = MakeSamples(10 * kBatchSize + 1, 1);
  const std::string data_ = Feed("data", samples_);
  std::map<std::string, std::unique_ptr<Process>> processes_;

 private:
  std::optional<launcher::ReservedPorts> ports_;
  int trainers_ = 0;
};

// Whether the process's standard error comes to hold `text`.
bool Logs(const Process& process, const std::string& text);

// The last line of a log: a failed process's error.
std::string LastLine(const std::string& log);

// A socket that listens on a free loopback port, and never answers.
class Listener {
 public:
  Listener();
  const std::string& endpoint() const { return port_.endpoints[0]; }
  bool WasCalled() const;

 private:
  launcher::ReservedPorts port_ = launcher::ReserveFreePorts(1).value();
};

}  // namespace blockmap::test
