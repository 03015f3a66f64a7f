// What transpiles, but may not train as its author expects.
#pragma once

#include <string>
#include <vector>

#include "transpiler/analysis/model.h"

namespace blockmap {

// The variables that optimizers read as their rate, in order of first use.
std::vector<std::string> LearningRates(const Program& update);

// Rates that are set from outside the graph, and ops whose result depends on how a batch is shared
// among trainers.
std::vector<std::string> Warnings(const Model& model);

}  // namespace blockmap
