// Gives the map its blocks.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "blockmap/transpile.h"
#include "plan/program/edit.h"
#include "transpiler/analysis/slicing.h"

namespace blockmap {

// Sets each variable's blocks and `whole_reason`, the lower bound and each pserver's memory, for
// the pservers that `map` lists, and with a profile their traffic. Refuses a layout that is past
// `options.pserver_memory_bytes`. `stages` are those of the update's ops.
absl::Status LayOut(const Slicing& slicing, const std::vector<int>& stages,
                    const TranspileOptions& options, const NameMaker& names, BlockMap& map);

}  // namespace blockmap
