#include "launcher/job/job_epoch.h"

#include <utility>

#include "plan/map_json.h"

namespace blockmap::launcher {

std::optional<JobEpoch> ParseEpoch(const Event& event, int coordinator) {
  if (event.kind != Event::Kind::kEpoch) return std::nullopt;
  absl::StatusOr<BlockMap> map = ParseBlockMap(event.message);
  if (!map.ok()) return std::nullopt;
  std::vector<bool> is_present(map->pservers.size(), true);
  for (const int pserver : event.absent) {
    if (pserver < 0 || pserver >= std::ssize(is_present)) return std::nullopt;
    is_present[pserver] = false;
  }
  return JobEpoch{event.step, *std::move(map), std::move(is_present), coordinator};
}

}  // namespace blockmap::launcher
