// What read-only pservers hold of a checkpoint.
#pragma once

#include "blockmap/block_map.h"
#include "runtime/checkpoint/row_reader.h"
#include "runtime/reading/step.h"

namespace blockmap::serving {

// Its variables without their optimizers' state, and still without blocks.
std::vector<Variable> VariablesOf(const checkpoint::Manifest& manifest);

// Reads one pserver's blocks. With `earlier` the result shares its rows, and has only those that
// differ in memory of its own. Refuses a checkpoint of another model than the map's.
absl::StatusOr<std::shared_ptr<const reading::Step>> LoadStep(const checkpoint::Source& source,
                                                              const BlockMap& map, int pserver,
                                                              const reading::Step* earlier);

}  // namespace blockmap::serving
