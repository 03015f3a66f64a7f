// Strikes a simulated job with deaths, partitions, pauses and resizes, and starts processes again
// as a launcher would.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "tests/support/scripted_job.h"

namespace blockmap::test {

// The plans of one model, and those that resizes lead to.
class ResizablePlans {
 public:
  explicit ResizablePlans(const ModelSpec& spec) : programs_(ModelPrograms(spec)) {}

  const Plan& For(int64_t pservers, int64_t trainers, int64_t replicas);
  const Plan& Resized(const BlockMap& current, int64_t pservers);
  const Plan& Of(const BlockMap& map) const { return plans_.at({map.fingerprint, map.trainers}); }

 private:
  const Plan& Keep(Plan&& plan);

  const ProgramPair programs_;
  std::map<std::pair<std::string, int>, Plan> plans_;  // By fingerprint and trainers.
  std::map<std::tuple<int64_t, int64_t, int64_t>, const Plan*> first_;
  std::map<std::pair<const Plan*, int64_t>, const Plan*> resized_;
};

class Storm {
 public:
  enum class Blow { kKillPserver, kKillTrainer, kCutOffPserver, kResize, kPause, kSplit, kOther };

  // The references must outlive it.
  Storm(ScriptedJob& job, ResizablePlans& plans, Dice& dice, bool replaces_trainers)
      : job_(job), plans_(plans), dice_(dice), replaces_trainers_(replaces_trainers) {}

  // Lets one thing happen, and fails the test if two layouts are in force. False once the job is
  // over, or has run for so long that it must be hanging.
  bool Step();
  // Until all pservers and trainers are in one epoch, and nothing is due. False if the job ends.
  bool AwaitCalm();
  void Strike(Blow blow);

  uint32_t epochs() const { return epochs_.empty() ? 0 : epochs_.rbegin()->first; }
  bool has_resized() const;
  // The blows, and then each process's log.
  std::string Story();

 private:
  using Process = Simulation::Process;

  Simulation& simulation() { return job_.simulation(); }
  // The pserver that coordinates the latest epoch, if that is in force.
  pserver::PserverNode* FindCoordinator();
  Process* AnyPserver();
  Process* AnyTrainer();
  void After(connection::Duration delay, std::function<void()> action);
  void Note(const std::string& what);
  void StartJoiner(int index);
  void Replace(const Process& lost);
  void Resize();
  void Split();
  void CheckEpochs();

  ScriptedJob& job_;
  ResizablePlans& plans_;
  Dice& dice_;
  const bool replaces_trainers_;
  std::multimap<connection::Duration, std::function<void()>> due_;
  std::map<uint32_t, wire::Epoch> epochs_;  // That a pserver has seen come into force.
  Simulation::Link* asker_ = nullptr;       // For the last resize.
  std::string story_;
};

}  // namespace blockmap::test
