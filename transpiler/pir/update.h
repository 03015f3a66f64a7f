// What the update of a PIR program needs, once it has been found.
#pragma once

#include "absl/status/status.h"
#include "transpiler/analysis/model.h"

namespace blockmap {

// Pservers' programs are ProgramDescs, so they cannot carry an op that only PIR has.
absl::Status CheckUpdateIsRaised(const Model& model);

// PIR gives every table a dense gradient, which moves all rows. Where the update would leave a row
// with a zero gradient as it is, or the user has asked for that, this declares the gradient as
// selected rows. A step then costs what its rows do.
void DeclareRowGradients(Model& model);

}  // namespace blockmap
