// Checks a native trainer's two programs against the map.
#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "transpiler/verify/map_index.h"
#include "transpiler/verify/program_index.h"

namespace blockmap::verify {

// The declarations of what the trainer pushes, for the pservers' receives to be held against.
struct Pushed {
  std::vector<const Var*> gradients;  // For each variable. Null if frozen, or after a fault.
  absl::flat_hash_map<absl::string_view, const Var*> scalars;  // Null after a fault.
};

// For a trainer of either target: it has neither an optimizer nor optimizer state.
void CheckNoOptimizer(const MapIndex& map, const ProgramIndex& program);

Pushed VerifyTrainer(const MapIndex& map, const ProgramIndex& main, const ProgramIndex& startup);

}  // namespace blockmap::verify
