#include "launcher/launch/replicas.h"

#include <algorithm>
#include <set>
#include <vector>

#include "base/status.h"
#include "plan/endpoints.h"
#include "transpiler/replan.h"

namespace blockmap::launcher {
namespace {

bool CrowdsOwners(const BlockMap& map) {
  const std::vector<int> hosts = NumberHosts(map.pservers);
  const int possible = std::min(map.replicas, std::ranges::max(hosts) + 1);
  for (const Variable& variable : map.variables) {
    for (const Block& block : variable.blocks) {
      std::set<int> used;
      ForEachOwner(block, [&](int owner) { used.insert(hosts[owner]); });
      if (std::ssize(used) < possible) return true;
    }
  }
  return false;
}

}  // namespace

absl::Status SetReplicas(Plan& plan, int64_t replicas) {
  if (replicas == plan.map.replicas) return absl::OkStatus();
  if (plan.map.mode != Mode::kSync) {
    return BadInput("--replicas is for sync mode, and the plan has --mode async");
  }
  if (plan.source.empty()) {
    return BadInput("--replicas: the plan does not keep its source, so no other can be made from ",
                    "it; transpile it again, with --replicas ", replicas);
  }
  BlockMap wanted = plan.map;
  wanted.replicas = static_cast<int>(replicas);
  ASSIGN_OR_RETURN(plan, Replan(plan.source, wanted, {.pservers = wanted.pservers}));
  return absl::OkStatus();
}

absl::Status SeparateReplicas(Plan& plan) {
  if (plan.map.replicas == 1 || !CrowdsOwners(plan.map)) return absl::OkStatus();
  ASSIGN_OR_RETURN(plan, Replan(plan.source, plan.map, {.pservers = plan.map.pservers}));
  return absl::OkStatus();
}

}  // namespace blockmap::launcher
