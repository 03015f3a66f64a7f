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

}  // namespace

absl::Status LayOut(const Slicing& slicing, const std::vector<int>& stages,
                    const TranspileOptions& options, const NameMaker& names, BlockMap& map) {
  const std::vector<Placeable> placeables = Placeables(map, slicing.constraints);
  ASSIGN_OR_RETURN(const Guidance guidance, Guidance::Read(options, map));
  const auto place = [&](int pservers) {
    Placement fresh = (map.policy == Policy::kBalanced ? PlaceBalanced : PlaceRoundRobin)(
        placeables, pservers, options.min_block_elements);
    return guidance.Apply(placeables, pservers, std::move(fresh));
  };
  const int pservers = static_cast<int>(map.pservers.size());
  const Placement placement = place(pservers);

  const MemoryModel memory(map, slicing.update, stages);
  if (memory.TotalBytes() == kMaxMemoryBytes) {
    return BadInput("the size of parameters, state and ", Counted(map.trainers, "gradient"),
                    " overflows the limit of 2^62 bytes; check the parameters' dimensions");
  }
  map.pserver_memory_bytes = memory.PserverBytes(placement, pservers);
  const auto fullest = std::ranges::max_element(map.pserver_memory_bytes);
  if (const int64_t allowed = options.pserver_memory_bytes.value_or(kMaxMemoryBytes);
      *fullest > allowed) {
    const std::optional<int> enough =
        LeastCountThatFits(DivideUp(memory.TotalBytes(), allowed), [&](int count) {
          return std::ranges::max(memory.PserverBytes(place(count), count)) <= allowed;
        });
    return BadInput(
        "pserver ", fullest - map.pserver_memory_bytes.begin(), " needs ", *fullest, " bytes (",
        BytesText(*fullest), ") for parameters, optimizer state and the gradient buffers of ",
        Counted(map.trainers, "trainer"), ", and --pserver-memory allows ", allowed, " (",
        BytesText(allowed), "); ",
        enough ? absl::StrCat("the least that would fit is ", Counted(*enough, "pserver"))
               : AdviceWhenNothingFits(map, slicing.constraints));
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
      variable.blocks.push_back({next_id++, variable.name + suffix, offset, size, cut.pserver});
      offset += size;
    }
    if (cuts.size() == 1 && pservers > 1) {
      variable.whole_reason = WholeReason(placeables[index], slicing.constraints[index], options);
    }
  }
  guidance.Report(placeables, placement, map);
  return absl::OkStatus();
}

}  // namespace blockmap
