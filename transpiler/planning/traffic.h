// The bytes that each row sends and receives in a step, by a profile.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/block_map.h"
#include "transpiler/planning/heat.h"
#include "transpiler/planning/placement.h"

namespace blockmap {

// By variable. Adds a warning for each table that the profile does not fit.
absl::StatusOr<std::vector<Heat>> ReadTraffic(const std::filesystem::path& profile,
                                              const BlockMap& map,
                                              std::vector<std::string>& warnings);

// Gives the map's blocks their traffic, and the map its lower bound.
void StateTraffic(const std::vector<Heat>& traffic, const std::vector<Placeable>& variables,
                  BlockMap& map);

}  // namespace blockmap
