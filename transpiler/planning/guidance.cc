#include "transpiler/planning/guidance.h"

#include <algorithm>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "transpiler/planning/adjust.h"
#include "transpiler/planning/replicas.h"
#include "transpiler/planning/traffic.h"

namespace blockmap {

absl::StatusOr<Guidance> Guidance::Read(const TranspileOptions& options, const BlockMap* running,
                                        BlockMap& map) {
  Guidance guidance;
  guidance.policy_ = options.policy;
  guidance.replicas_ = options.replicas;
  guidance.min_block_elements_ = options.min_block_elements;
  if (!options.profile.empty()) {
    absl::StatusOr<std::vector<Heat>> traffic = ReadTraffic(options.profile, map, map.warnings);
    if (!traffic.ok()) return InContext("--profile", traffic.status());
    guidance.traffic_ = *std::move(traffic);
  }
  if (running != nullptr) {
    ASSIGN_OR_RETURN(guidance.previous_,
                     Inherit(*running, "the job's map", PserverMatching::kByIndex, map));
    return guidance;
  }
  if (options.previous.empty()) return guidance;
  if (options.policy == Policy::kRoundRobin) {
    return BadInput("--policy round-robin fixes every block's place, so --previous could keep ",
                    "none; leave one out");
  }
  const absl::StatusOr<BlockMap> earlier = ReadBlockMap(options.previous);
  if (!earlier.ok()) return InContext("--previous", earlier.status());
  absl::StatusOr<Inheritance> previous =
      Inherit(*earlier, Quote(options.previous.string()), PserverMatching::kByEndpoint, map);
  if (!previous.ok()) return InContext("--previous", previous.status());
  guidance.previous_ = *std::move(previous);
  guidance.logs_moves_ = true;
  if (guidance.previous_->had_profile && options.profile.empty()) {
    map.warnings.emplace_back(
        "the previous map was made with a profile; give --profile too, or traffic may be uneven");
  }
  return guidance;
}

Inheritance Guidance::PreviousFor(int pservers) const {
  Inheritance previous = *previous_;
  // With more pservers than the map has, those that left must not pass for the added ones.
  const int gone = static_cast<int>(previous.is_new.size());
  for (auto* layout : {&previous.cuts, &previous.copies}) {
    for (std::vector<Cut>& cuts : *layout) {
      for (Cut& cut : cuts) {
        if (cut.pserver == gone) cut.pserver = pservers;
        std::ranges::replace(cut.replicas, gone, pservers);
      }
    }
  }
  previous.is_new.resize(pservers, true);
  return previous;
}

Placement Guidance::Apply(const std::vector<Placeable>& variables, std::vector<int> hosts,
                          Placement fresh) const {
  const int pservers = static_cast<int>(hosts.size());
  const bool is_balanced = policy_ == Policy::kBalanced;
  std::optional<Inheritance> previous;
  if (previous_) previous = PreviousFor(pservers);
  Placement placement = is_balanced && (previous || !traffic_.empty())
                            ? Adjust({variables, traffic_, pservers, min_block_elements_, fresh},
                                     previous ? &*previous : nullptr)
                            : std::move(fresh);
  PlaceReplicas({.variables = variables,
                 .replicas = replicas_,
                 .hosts = std::move(hosts),
                 .min_block_elements = min_block_elements_,
                 .may_cut = is_balanced,
                 .previous = previous ? &previous->copies : nullptr},
                placement);
  return placement;
}

void Guidance::Report(const std::vector<Placeable>& variables, const Placement& placement,
                      BlockMap& map) const {
  if (!traffic_.empty()) StateTraffic(traffic_, variables, map);
  if (logs_moves_) Log("transpile", DescribeMoves(*previous_, placement, map));
}

}  // namespace blockmap
