// The fluid-1.8 target: programs that stock Paddle 1.8.5 runs. docs/fluid.md defines them. The
// update stays in Paddle's own ops, so whatever a reduction spans stays whole on one pserver.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "transpiler/analysis/slicing.h"
#include "transpiler/passes/passes.h"

namespace blockmap::fluid {

// Refuses ops, attributes, types and maths that 1.8.5 lacks, naming all that the model has.
absl::Status CheckCompatible(Model& model);

// Stock cuts and fetches rows of float32 only, so other tables are kept and pulled whole.
absl::Status RestrictTables(Model& model, std::vector<Constraint>& constraints);

// Fills in the programs of `plan` from a model that has been laid out.
absl::Status Lower(const NameMaker& names, const Slicing& slicing, std::vector<PserverShare> shares,
                   Model& model, Plan& plan);

}  // namespace blockmap::fluid
