// Jobs in which each push has a bit of its own, so that a weight shows which it holds, and how
// often.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tests/support/plans.h"
#include "tests/support/scripted_job.h"

namespace blockmap::test {

inline constexpr int kMaxSteps = 4;

ModelSpec MarkedModel(const std::string& optimizer = "sgd", Clip clip = Clip::kNone);

class MarkedPlans {
 public:
  MarkedPlans(const ModelSpec& spec, Mode mode) : programs_(ModelPrograms(spec)), mode_(mode) {}

  const Plan& For(int64_t pservers, int64_t trainers);
  const Plan& Any(Dice& dice);

 private:
  const ProgramPair programs_;
  const Mode mode_;
  std::map<std::pair<int64_t, int64_t>, Plan> plans_;
};

double Mark(int rank, size_t step);
std::vector<Script> RandomScripts(Dice& dice, int trainers);

// The weights that hold the first `steps` steps of every trainer, once each.
Weights WeightsAfter(const std::vector<Script>& scripts, size_t steps);

void ExpectSyncSights(ScriptedJob& job, const std::vector<Script>& scripts);
// In the weights of those that await the others.
void ExpectLastWeights(ScriptedJob& job, const std::vector<Script>& scripts);
// That, and that nothing failed and every step was seen once.
void ExpectAllApplied(ScriptedJob& job, const std::vector<Script>& scripts);

struct SavedMoment {
  std::vector<int64_t> steps;   // By rank, as the manifest counts them.
  std::vector<int64_t> states;  // By rank: after how many steps of its script it gave its state.
  Weights weights;
};

// Oldest first.
std::vector<SavedMoment> ReadCheckpoints(const std::filesystem::path& folder);
// The weights that hold the first `steps[rank]` steps of each trainer.
Weights WeightsAfter(std::vector<Script> scripts, const std::vector<int64_t>& steps);

}  // namespace blockmap::test
