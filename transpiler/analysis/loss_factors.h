// The factors of a loss that depend on the whole batch, such as the count of a masked mean.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "transpiler/analysis/loss.h"
#include "transpiler/analysis/samples.h"

namespace blockmap {

class LossFactors {
 public:
  // The references must outlive it.
  LossFactors(const Program& main, const Dataflow& flow, const StepSplit& split,
              const SampleFlow& samples);

  // Notes that the op multiplies or divides by a value that needs no parameter. Returns false if
  // that value depends on the batch other than through sums, means and counts.
  bool Add(const std::string& factor, int product);
  // For an op that divides by a sum, and hands that to its gradient's op.
  void AddOwnDivisor(const std::string& name);
  // For a mean over what a mask has picked. It counts as a sum that is divided by their number.
  void AddMeanOfPicked(int mean) { means_of_picked_.insert(mean); }
  bool empty() const { return totals_.empty() && means_of_picked_.empty(); }
  // Whether the op mixes samples only by way of these factors.
  bool Accounts(int op) const { return products_.contains(op) || derived_.contains(op); }

  // `sums` are the ops that sum the loss's terms. The other two mark the ops that the loss depends
  // on, and those on which it depends linearly. An error says why the loss cannot be weighed.
  absl::StatusOr<LossWeighing> Weighing(const std::vector<int>& sums,
                                        const std::vector<bool>& is_upstream,
                                        const std::vector<bool>& is_linear) const;

 private:
  // Whether the value that the op reads is a total of the batch, or is computed from one.
  bool FollowsTotal(Dataflow::Read read, int reader) const;
  absl::Status CheckOnlyScales(const std::vector<bool>& is_upstream,
                               const std::vector<bool>& is_linear) const;
  absl::Status AddGradientsOf(int sum, LossWeighing& weighing) const;

  const Program& main_;
  const std::vector<Op>& ops_;
  const Dataflow& flow_;
  const StepSplit& split_;
  const SampleFlow& samples_;
  std::vector<bool> follows_total_;  // By op.
  std::map<int, bool> totals_;       // By variable: whether it is a mean.
  std::set<int> derived_;            // The ops between those and the factors.
  std::set<std::string> factors_;
  std::set<int> products_;
  std::set<int> means_of_picked_;
};

}  // namespace blockmap
