// A training program taken apart into what trainers do and what pservers do. It knows no layout.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/block_map.h"
#include "plan/program/program.h"
#include "transpiler/analysis/loss.h"

namespace blockmap {

struct Model {
  // The forward and backward ops, then from `ops_before_update` on those that read new parameters.
  Program trainer;
  size_t ops_before_update = 0;
  Program trainer_startup;  // Without the initializers of what pservers serve.

  // Everything from the raw gradients to the end of the step, on whole variables. Ops that need no
  // samples, such as a step counter's, are in both programs if both need them.
  Program update;
  Program update_startup;

  // The map so far: the model's fingerprint, loss, rates, warnings, and variables without blocks.
  BlockMap map;
  LossWeighing loss_weighing;
  // One-element values that the update reads and that trainers supply each step.
  std::vector<std::string> pushed_scalars;
};

// Refuses, by name, whatever could not train on pservers as it does in one process.
absl::StatusOr<Model> BuildModel(Program main, Program startup,
                                 std::optional<LossReduction> loss_reduction);

}  // namespace blockmap
