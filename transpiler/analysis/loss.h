// Finds the loss, and whether it is a mean or a sum over samples.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "blockmap/block_map.h"
#include "transpiler/analysis/step_split.h"

namespace blockmap {

struct Loss {
  std::string name;  // Of the first, if there are several; empty if none is found.
  std::optional<LossReduction> reduction;
  std::string why_unclear;
  bool averages_sequence_steps =
      false;  // A mean over the steps of LoD sequences, not over samples.
};

Loss AnalyzeLoss(const Program& main, const Dataflow& flow, const StepSplit& split);

}  // namespace blockmap
