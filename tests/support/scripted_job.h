// Trainers that push what a test tells them to, in a simulated job.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/simulation.h"

namespace blockmap::test {

// Whole variables by name. A double holds a float exactly, so equal values are equal bits.
using Weights = std::map<std::string, std::vector<double>>;

struct ScriptedGradient {
  std::vector<double> values;  // One value stands for all.
  std::vector<int64_t> ids;    // For a variable that is pushed by rows.
  bool is_skipped = false;
  bool is_assigned = false;  // The values are the variable's new ones.
  // Before the step the buffer holds each of these in turn, and is offered after the first.
  std::vector<double> earlier_values;
};

struct ScriptedStep {
  std::map<std::string, ScriptedGradient> gradients;  // Zero for a variable that is left out.
  int64_t samples = 1;
  std::optional<double> rate;
  connection::Duration pause{};  // Before the step.
  bool postpones = false;        // The trainer cannot be saved just before this step.
  int all_reduces = 0;           // Before the step. Each sums 1 and the rank.
  bool saves = false;            // After those, which must be two: asks for a checkpoint of here.
  // After those: the variables that trainer 0 fills with a value, between two more AllReduces.
  std::map<std::string, double> writes;
  // Just before the step: so many previews of its gradients, and then perhaps a final one.
  int previews = 0;
  bool has_final_preview = false;
  std::optional<int64_t> collectives;  // That those name.
  bool sums_samples = false;  // Over the step, before it begins. It does not if it has none.
  bool broadcasts = false;    // The number of the step.
};

struct Script {
  std::vector<ScriptedStep> steps;
  bool awaits_others = true;
};

struct Transcript {
  std::vector<Weights> seen;                        // On joining, and after each step.
  std::multimap<int64_t, Weights> seen_after;       // The same, by the steps so far.
  std::vector<double> rates;                        // Of each step.
  std::vector<std::array<double, 2>> sums;          // Of each AllReduce.
  std::map<size_t, std::vector<Weights>> previews;  // By the script's step. Absent rows are zero.
  std::map<int64_t, std::string> broadcasts;        // By the steps after which each was due.
  std::map<size_t, double> summed_samples;          // By the script's step.
  std::string restored_notes;
  Weights last;  // If it awaits the others: all that pservers hold, optimizer state included.
};

class ScriptedJob {
 public:
  // There is a script for each of the plan's trainers.
  ScriptedJob(const Plan& plan, std::vector<Script> scripts, const SimulationOptions& options = {});

  Simulation& simulation() { return simulation_; }
  const Transcript& transcript(int rank) const { return trainers_[rank].transcript; }

  // A new process takes up the script where the pservers say that its rank had got to.
  void Restart(int rank);
  // Lets one thing happen, which may be that time passes. False once the job is over.
  bool Step();
  // To the end, which must come within `deadline` of simulated time.
  void Run(connection::Duration deadline = std::chrono::minutes(1));
  // The errors of the processes that failed, a line each.
  std::string Failures();

 private:
  using Range = client::StoreRequests::Range;

  struct Call {
    std::function<absl::Status()> run;
    bool waits_first = false;
    connection::Duration pause{};
  };
  struct Trainer {
    Script script;
    size_t steps_done = 0;  // Of the script's, so less those that an AllReduce made it take.
    bool is_new = true;     // Its process has seen no weights yet.
    std::array<double, 2> sums{};
    std::deque<Call> calls;
    std::optional<connection::Duration> wakes;
    std::map<std::string, std::vector<std::byte>> fetched;
    Transcript transcript;
  };

  client::StoreRequests StoreOf(int rank) {
    return client::StoreRequests(simulation_.map_of(rank));
  }
  absl::Status GiveResumePoint(int rank);
  void AddScript(int rank);
  absl::Status GiveState(int rank);
  absl::Status AnswerCheckpoint(int rank);
  absl::Status AskForRows(int rank, bool is_ahead);
  void AddRowRequests(int rank);
  void AddLook(int rank);
  // Makes the call, and puts what follows from its answer next in line.
  absl::Status AllReduce(int rank);
  void AddWrites(int rank, const ScriptedStep& step);
  absl::Status ReadRest(int rank, Range left, std::span<std::byte> values);
  absl::Status WriteRest(int rank, Range left, wire::Bytes values);
  void AddOffers(int rank, const ScriptedStep& step);
  void AddPushes(int rank, const ScriptedStep& step);
  void AddPreview(int rank, const ScriptedStep& step, bool is_final);
  void AddStep(int rank, const ScriptedStep& step);
  void AddEnding(int rank);
  absl::Status Push(int rank, int variable, const ScriptedStep& step);
  bool TryCall(int rank);

  Simulation simulation_;
  std::deque<Trainer> trainers_;
  bool is_overtaken_ = false;
};

// Runs a job that must succeed, and returns trainer 0's transcript.
Transcript RunScripts(const Plan& plan, std::vector<Script> scripts,
                      const SimulationOptions& options = {});

}  // namespace blockmap::test
