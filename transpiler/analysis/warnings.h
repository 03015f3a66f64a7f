// What may not train as its author expects, whether that is warned of or refused.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "blockmap/transpile.h"
#include "transpiler/analysis/model.h"

namespace blockmap {

// The variables that optimizers read as their rate, in order of first use.
std::vector<std::string> LearningRates(const Program& update);

// Rates that are set from outside the graph, and ops whose result depends on how a batch is shared
// among trainers.
std::vector<std::string> Warnings(const Model& model);

// The name of a learning rate that is surely meant to be set from outside the graph, or "".
std::string RateThatTrainersMustSet(const Model& model);

// Refuses an op that cannot give one process's result once several trainers share its batch.
absl::Status CheckBatchCanBeShared(const Model& model, const TranspileOptions& options);

}  // namespace blockmap
