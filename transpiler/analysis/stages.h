// Divides the update into stages, so that all the totals of a stage are exchanged at once.
#pragma once

#include <vector>

#include "plan/program/dataflow.h"

namespace blockmap {

// The stage of each op; sorting by it keeps the program's meaning. A blockmap_reduce is in the
// earliest stage at whose end its total can be complete. Every other op is as late as possible, so
// that few temporaries have to outlive a stage.
std::vector<int> AssignStages(const Program& update, const Dataflow& flow);

}  // namespace blockmap
