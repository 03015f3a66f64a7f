#include "transpiler/planning/layout.h"

#include <algorithm>
#include <optional>

#include "base/status.h"
#include "base/text.h"
#include "plan/endpoints.h"
#include "transpiler/planning/guidance.h"
#include "transpiler/planning/memory.h"
#include "transpiler/planning/placement.h"

namespace blockmap {
namespace {

// A pserver may hold only one block of some variables. Its replicas of the others would be more.
std::vector<Constraint> ConstraintsFor(int replicas, std::vector<Constraint> constraints) {
  for (Constraint& each : constraints) {
    if (replicas == 1 || !each.one_block_per_pserver || !each.whole_reason.empty()) continue;
    each.whole_reason = "its update counts steps, so no pserver can hold replicas of two parts";
  }
  return constraints;
}

std::vector<Placeable> Placeables(const BlockMap& map, const std::vector<Constraint>& constraints) {
  std::vector<Placeable> placeables;
  for (size_t index = 0; index < constraints.size(); ++index) {
    const Variable& variable = map.variables[index];
    const Constraint& constraint = constraints[index];
    placeables.push_back({
        .rows = variable.elements() / variable.row_elements(),
        .row_elements = variable.row_elements(),
        .whole = !constraint.whole_reason.empty(),
        .group = constraint.group,
        .is_table = variable.push_rows || variable.pull_rows,
        // Stock's optimizers advance their own beta powers, and its lookups take one range each.
        .one_block_per_pserver = constraint.one_block_per_pserver || map.target != Target::kNative,
        .is_hashed = variable.hashing.has_value(),
    });
  }
  return placeables;
}

// Fitting is nearly, not quite, monotonic in the count. So the counts just above the least
// conceivable one are tried in turn, and only what lies beyond them is bisected.
template <typename Fits>
std::optional<int> LeastCountThatFits(int64_t least_conceivable, const Fits& fits) {
  if (least_conceivable > kMaxPservers) return std::nullopt;
  constexpr int kTriedInTurn = 64;
  int low = static_cast<int>(least_conceivable);
  for (const int end = std::min(low + kTriedInTurn, kMaxPservers); low < end; ++low) {
    if (fits(low)) return low;
  }
  int high = kMaxPservers;
  if (!fits(high)) return std::nullopt;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (fits(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return high;
}

std::string AdviceWhenNothingFits(const BlockMap& map, const std::vector<Constraint>& constraints) {
  std::optional<size_t> largest;
  for (size_t index = 0; index < constraints.size(); ++index) {
    if (!constraints[index].whole_reason.empty() &&
        (!largest || map.variables[index].elements() > map.variables[*largest].elements())) {
      largest = index;
    }
  }
  std::string advice = absl::StrCat("no count of pservers up to ", kMaxPservers, " would fit");
  if (largest) {
    absl::StrAppend(&advice, " (", Quote(map.variables[*largest].name),
                    " stays whole: ", constraints[*largest].whole_reason, ")");
  }
  return advice + ", so allow more memory, or use fewer trainers or a smaller --min-block-size";
}

std::string WholeReason(const Placeable& variable, const Constraint& constraint,
                        const TranspileOptions& options) {
  if (variable.rows == 1) return "it has one row";
  if (variable.whole) return constraint.whole_reason;
  if (variable.rows < 2 * variable.FewestRows(options.min_block_elements)) {
    return absl::StrCat("too small for two blocks of ", options.min_block_elements, " elements");
  }
  return "it fits one pserver's share";
}

// Pservers beyond the map's are taken to be on the same hosts, in turn.
std::vector<int> HostsFor(int pservers, std::vector<int> hosts) {
  const size_t known = hosts.size();
  hosts.resize(pservers);
  for (size_t j = known; j < hosts.size(); ++j) hosts[j] = hosts[j - known];
  return hosts;
}

absl::StatusOr<Placement> PlacementOf(const BlockMap& given,
                                      const std::vector<Placeable>& placeables,
                                      const BlockMap& map) {
  const auto are_alike = [](const Variable& a, const Variable& b) {
    return a.name == b.name && a.shape == b.shape;
  };
  if (!std::ranges::equal(given.variables, map.variables, are_alike)) {
    return BadInput("the map is of another model than the plan's source");
  }
  Placement placement = {.lower_bound_elements = given.lower_bound_elements};
  for (size_t index = 0; index < placeables.size(); ++index) {
    const Placeable& placeable = placeables[index];
    std::vector<Cut>& cuts = placement.cuts.emplace_back();
    for (const Block& block : given.variables[index].blocks) {
      cuts.push_back({block.size_elements / placeable.row_elements, block.pserver, block.replicas});
    }
    if (!placeable.whole) continue;
    const Cut& first = placement.cuts[placeable.group][0];
    if (cuts[0] != Cut{placeable.rows, first.pserver, first.replicas}) {
      return BadInput("the map cuts ", Quote(given.variables[index].name),
                      ", or parts it from a variable that it must stay with");
    }
  }
  return placement;
}

}  // namespace

absl::Status LayOut(const Slicing& slicing, const std::vector<int>& stages,
                    const TranspileOptions& options, Precedent precedent, const NameMaker& names,
                    BlockMap& map) {
  const std::vector<Constraint> constraints = ConstraintsFor(map.replicas, slicing.constraints);
  const std::vector<Placeable> placeables = Placeables(map, constraints);
  const std::vector<int> hosts = NumberHosts(map.pservers);
  ASSIGN_OR_RETURN(const Guidance guidance, Guidance::Read(options, precedent.map, map));
  const auto place = [&](int pservers) {
    Placement fresh = (map.policy == Policy::kBalanced ? PlaceBalanced : PlaceRoundRobin)(
        placeables, pservers, options.min_block_elements);
    return guidance.Apply(placeables, HostsFor(pservers, hosts), std::move(fresh));
  };
  const int pservers = static_cast<int>(map.pservers.size());
  ASSIGN_OR_RETURN(const Placement placement, precedent.is_final
                                                  ? PlacementOf(*precedent.map, placeables, map)
                                                  : place(pservers));

  const MemoryModel memory(map, slicing.update, stages);
  if (memory.TotalBytes() == kMaxMemoryBytes) {
    return BadInput("the size of parameters, state and ", Counted(map.trainers, "gradient"),
                    " overflows the limit of 2^62 bytes; check the parameters' dimensions");
  }
  map.pserver_memory_bytes = memory.PserverBytes(placement, pservers);
  const auto fullest = std::ranges::max_element(map.pserver_memory_bytes);
  if (const int64_t allowed = options.pserver_memory_bytes.value_or(kMaxMemoryBytes);
      *fullest > allowed) {
    const int64_t least = std::max<int64_t>(DivideUp(memory.TotalBytes(), allowed), map.replicas);
    const std::optional<int> enough = LeastCountThatFits(least, [&](int count) {
      return std::ranges::max(memory.PserverBytes(place(count), count)) <= allowed;
    });
    return BadInput(
        "pserver ", fullest - map.pserver_memory_bytes.begin(), " needs ", *fullest, " bytes (",
        BytesText(*fullest), ") for parameters, optimizer state and the gradient buffers of ",
        Counted(map.trainers, "trainer"), map.replicas > 1 ? ", with its replicas" : "",
        ", and --pserver-memory allows ", allowed, " (", BytesText(allowed), "); ",
        enough ? absl::StrCat("the least that would fit is ", Counted(*enough, "pserver"))
               : AdviceWhenNothingFits(map, constraints));
  }

  map.lower_bound_elements = placement.lower_bound_elements;
  int64_t next_id = 0;
  for (size_t index = 0; index < map.variables.size(); ++index) {
    Variable& variable = map.variables[index];
    const std::vector<Cut>& cuts = placement.cuts[index];
    int64_t offset = 0;
    for (const Cut& cut : cuts) {
      const std::string suffix = cuts.size() == 1 ? "" : names.BlockSuffix(variable.blocks.size());
      const int64_t size = cut.rows * placeables[index].row_elements;
      variable.blocks.push_back({.id = next_id++,
                                 .name = variable.name + suffix,
                                 .offset_elements = offset,
                                 .size_elements = size,
                                 .pserver = cut.pserver,
                                 .replicas = cut.replicas});
      offset += size;
    }
    if (cuts.size() == 1 && pservers > 1) {
      variable.whole_reason = WholeReason(placeables[index], constraints[index], options);
    }
  }
  guidance.Report(placeables, placement, map);
  return absl::OkStatus();
}

}  // namespace blockmap
