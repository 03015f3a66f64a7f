#include "plan/epoch.h"

#include <algorithm>

#include "base/log.h"
#include "plan/plan.h"

namespace blockmap {
namespace {

template <typename Held>
void DropAbsentOwners(const std::vector<bool>& is_present, Held& held) {
  std::erase_if(held.replicas, [&](int replica) { return !is_present[replica]; });
  if (held.replicas.empty() || is_present[held.pserver]) return;
  held.pserver = held.replicas.front();
  held.replicas.erase(held.replicas.begin());
}

}  // namespace

BlockMap MapInForce(const BlockMap& map, const std::vector<bool>& is_present) {
  CHECK_EQ(is_present.size(), map.pservers.size());
  BlockMap in_force = map;
  if (std::ranges::count(is_present, false) == 0) return in_force;
  for (Variable& variable : in_force.variables) {
    for (Block& block : variable.blocks) DropAbsentOwners(is_present, block);
  }
  for (Persistable& each : in_force.persistables) {
    if (each.pserver >= 0) DropAbsentOwners(is_present, each);
  }
  for (size_t j = 0; j < in_force.pserver_memory_bytes.size(); ++j) {
    if (!is_present[j]) in_force.pserver_memory_bytes[j] = 0;
  }
  in_force.fingerprint = PlanFingerprint(in_force);
  return in_force;
}

const Block* FindLostBlock(const BlockMap& map, const std::vector<bool>& is_present) {
  CHECK_EQ(is_present.size(), map.pservers.size());
  for (const Variable& variable : map.variables) {
    for (const Block& block : variable.blocks) {
      bool is_held = false;
      ForEachOwner(block, [&](int owner) { is_held |= is_present[owner]; });
      if (!is_held) return &block;
    }
  }
  return nullptr;
}

}  // namespace blockmap
