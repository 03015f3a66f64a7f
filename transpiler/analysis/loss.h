// Finds the loss, and how the trainers' gradients of it add up to one process's.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "blockmap/block_map.h"
#include "transpiler/analysis/step_split.h"

namespace blockmap {

// What the backward pass must learn from the other trainers, if the loss is no plain mean or sum.
// Gradients then combine as a mean. Each of these variables has one writer.
struct LossWeighing {
  struct Total {
    std::string name;
    bool is_mean = false;
  };
  // The gradient of a sum over samples, and a result of the op that spreads it over them.
  struct SumGradient {
    std::string name;
    std::string reader_result;
    std::string picked;  // The terms, if it is of a mean over those that a mask has picked.
  };

  bool empty() const { return totals.empty() && sum_gradients.empty() && statistics.empty(); }

  std::vector<Total> totals;
  std::vector<std::string> derived;  // What the forward pass computes from those.
  std::vector<std::string> factors;  // Those of both kinds that the loss is scaled by.
  std::vector<SumGradient> sum_gradients;
  // Gradients that are sums over the samples whatever the loss is, as those of data_norm are.
  std::vector<std::string> statistics;
};

struct Loss {
  std::string name;  // Of the first, if there are several; empty if none is found.
  std::optional<LossReduction> reduction;
  LossWeighing weighing;
  std::string why_unclear;
  // A mean over the steps of LoD sequences, not over samples.
  bool averages_sequence_steps = false;
  // Names the first op on the way to the loss in which one sample's result depends on others.
  std::string where_samples_meet;
};

Loss AnalyzeLoss(const Program& main, const Dataflow& flow, const StepSplit& split);

}  // namespace blockmap
