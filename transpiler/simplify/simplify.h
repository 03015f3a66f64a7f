// Rewrites of the one-process program that change no result. Each replaces a form that exists for
// speed, and that would tie parameters to each other or to one process.
#pragma once

#include <optional>

#include "plan/program/edit.h"

namespace blockmap {

// Paddle's RNN layers make their weights views of one flat variable, for cuDNN. Afterwards each
// has memory of its own, and the flat variable is a constant that no op reads.
void SeparateRnnWeights(Program& startup);

// An optimizer with `use_multi_tensor` has one op for all parameters. Afterwards each has its own.
void SplitMergedOptimizers(Program& main);

// Gradient merge runs its optimizers in a conditional block. Afterwards they run in every step,
// and what they have changed is put back unless the condition holds.
void FlattenConditionalUpdates(const NameMaker& names, Program& main);

// The gradient op of data_norm lists the statistics as outputs, which only its GPU kernel writes.
// Afterwards just the optimizer does, as on a CPU.
void DetachDataNormStatistics(const NameMaker& names, Program& main);

// Takes out the ops that check and unscale gradients and adapt the scale. Returns the one op that
// is to do all that on the trainers, or nothing if the program has no such ops in the usual form.
std::optional<Op> TakeOutLossScaling(Program& main);

// Paddle's static ASGD never stores its step counter, so it averages over one gradient, which is
// SGD. Returns whether the program had such ops, and now has those of SGD.
bool RestateAsgd(Program& main);

}  // namespace blockmap
