// Makes plans for a running job from the source that its plan keeps. Both functions verify their
// result, log nothing, write no file, and may be called from several threads at once.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "plan/plan.h"

namespace blockmap {

struct Replanning {
  std::vector<std::string> pservers;
  std::optional<int64_t> pserver_memory_bytes;  // Refuse a plan that needs more on any pserver.
  std::filesystem::path profile;                // If set, its traffic is spread evenly too.
};

// The balanced layout for these endpoints that moves least from `current`, with its counts of
// trainers and replicas. Pserver j stays pserver j whatever its endpoint, so shrinking removes the
// highest. Variables and persistables keep their order. The trainer's programs change only in their
// stamps, and in the attributes `blocks` and `pservers`, which repeat the map.
absl::StatusOr<Plan> Replan(const std::string& source, const BlockMap& current,
                            const Replanning& wanted);

// The plan whose map is `map`. That must be a plan's own map, in which no block lacks a replica.
absl::StatusOr<Plan> RebuildPlan(const std::string& source, const BlockMap& map);

}  // namespace blockmap
