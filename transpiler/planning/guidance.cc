#include "transpiler/planning/guidance.h"

#include "base/log.h"
#include "base/status.h"
#include "transpiler/planning/adjust.h"
#include "transpiler/planning/traffic.h"

namespace blockmap {

absl::StatusOr<Guidance> Guidance::Read(const TranspileOptions& options, BlockMap& map) {
  Guidance guidance;
  guidance.policy_ = options.policy;
  guidance.min_block_elements_ = options.min_block_elements;
  if (!options.profile.empty()) {
    absl::StatusOr<std::vector<Heat>> traffic = ReadTraffic(options.profile, map, map.warnings);
    if (!traffic.ok()) return InContext("--profile", traffic.status());
    guidance.traffic_ = *std::move(traffic);
  }
  if (options.previous.empty()) return guidance;
  if (options.policy == Policy::kRoundRobin) {
    return BadInput("--policy round-robin fixes every block's place, so --previous could keep ",
                    "none; leave one out");
  }
  ASSIGN_OR_RETURN(guidance.previous_, Inherit(options.previous, map));
  if (guidance.previous_->had_profile && options.profile.empty()) {
    map.warnings.emplace_back(
        "the previous map was made with a profile; give --profile too, or traffic may be uneven");
  }
  return guidance;
}

Placement Guidance::Apply(const std::vector<Placeable>& variables, int pservers,
                          Placement fresh) const {
  if (policy_ == Policy::kRoundRobin || (traffic_.empty() && !previous_)) return fresh;
  const Adjustment task = {variables, traffic_, pservers, min_block_elements_, fresh};
  if (!previous_) return Adjust(task, nullptr);
  Inheritance previous = *previous_;
  // With more pservers than the map has, those that left must not pass for the added ones.
  const int gone = static_cast<int>(previous.is_new.size());
  for (std::vector<Cut>& cuts : previous.cuts) {
    for (Cut& cut : cuts) cut.pserver = cut.pserver == gone ? pservers : cut.pserver;
  }
  previous.is_new.resize(pservers, true);
  return Adjust(task, &previous);
}

void Guidance::Report(const std::vector<Placeable>& variables, const Placement& placement,
                      BlockMap& map) const {
  if (!traffic_.empty()) StateTraffic(traffic_, variables, map);
  if (previous_) Log("transpile", DescribeMoves(*previous_, placement, map));
}

}  // namespace blockmap
