// Turns a layout that is nearly right into an even one, and moves little.
#pragma once

#include <vector>

#include "transpiler/planning/heat.h"
#include "transpiler/planning/placement.h"
#include "transpiler/planning/previous.h"

namespace blockmap {

struct Adjustment {
  const std::vector<Placeable>& variables;
  const std::vector<Heat>& traffic;  // By variable. Empty without a profile.
  int pservers;
  int64_t min_block_elements;
  // What would be planned without a profile or a previous map. Memory need be no more even.
  const Placement& fresh;
};

// Starts from `previous`, or from the fresh layout if that is null.
Placement Adjust(const Adjustment& task, const Inheritance* previous);

}  // namespace blockmap
