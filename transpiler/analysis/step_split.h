// Divides the ops of one training step between trainers and pservers.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "plan/program/dataflow.h"

namespace blockmap {

// Ops and variables are numbered as in the Dataflow. Every op is on at least one side.
struct StepSplit {
  struct Parameter {
    int var;
    int gradient;  // As the backward pass leaves it, before any clip or regularizer.
  };
  std::vector<Parameter> parameters;  // In the order of their optimizer ops.
  std::vector<int> fed_scalars;       // Feeds that the update reads.

  std::vector<bool> on_trainer;
  std::vector<bool> on_pserver;
  int first_op_after_update = 0;  // The first trainer op to read a new parameter, or the op count.

  std::vector<bool> backward;
  std::vector<bool> needs_samples;     // Depends on a feed, other than through a parameter.
  std::vector<bool> needs_parameters;  // Depends on a trained parameter.
};

// Whether the shapes are equal but for dimensions of 1. Paddle may declare a gradient so.
bool DifferOnlyInRank(std::span<const int64_t> first, std::span<const int64_t> second);

// Fails if values would have to cross between the sides other than as one push of gradients and
// one pull of parameters.
absl::StatusOr<StepSplit> SplitStep(const Program& main, const Dataflow& flow);

}  // namespace blockmap
