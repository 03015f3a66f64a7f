// Gives the map its blocks.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "blockmap/transpile.h"
#include "plan/program/edit.h"
#include "transpiler/analysis/slicing.h"

namespace blockmap {

// The map of a running job, from which a layout starts.
struct Precedent {
  const BlockMap* map = nullptr;  // Null for a job that is yet to start.
  bool is_final = false;          // Its blocks are taken as they are. It must then be sound.
};

// Sets each variable's blocks and `whole_reason`, the lower bound and each pserver's memory, for
// the pservers that `map` lists, and with a profile their traffic. Refuses a layout that is past
// `options.pserver_memory_bytes`. `stages` are those of the update's ops.
absl::Status LayOut(const Slicing& slicing, const std::vector<int>& stages,
                    const TranspileOptions& options, Precedent precedent, const NameMaker& names,
                    BlockMap& map);

}  // namespace blockmap
