// Where an earlier map has the rows of this one.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/block_map.h"
#include "transpiler/planning/placement.h"

namespace blockmap {

struct Inheritance {
  // By variable, tiling it. An owner past the last pserver has left, and kNobody's rows are new.
  std::vector<std::vector<Cut>> cuts;
  std::vector<bool> is_new;  // By pserver.
  bool had_profile = false;
};

// Pservers are matched by endpoint, and the rest in order. Variables are matched by name, and keep
// the rows that both maps have if a row has the same shape and type.
absl::StatusOr<Inheritance> Inherit(const std::filesystem::path& previous, const BlockMap& map);

// A sentence for the log.
std::string DescribeMoves(const Inheritance& before, const Placement& after, const BlockMap& map);

}  // namespace blockmap
