#include "transpiler/planning/read_only.h"

#include "absl/strings/str_cat.h"
#include "base/hash.h"
#include "base/text.h"
#include "blockmap/transpile.h"
#include "plan/plan.h"
#include "transpiler/planning/placement.h"

namespace blockmap {

void LayOutForReading(BlockMap& map) {
  std::vector<Placeable> placeables;
  placeables.reserve(map.variables.size());
  for (const Variable& variable : map.variables) {
    placeables.push_back({.rows = variable.elements() / variable.row_elements(),
                          .row_elements = variable.row_elements(),
                          .is_table = variable.pull_rows,
                          .one_block_per_pserver = true,
                          .is_hashed = variable.hashing.has_value()});
  }
  const Placement placement = PlaceBalanced(placeables, static_cast<int>(map.pservers.size()),
                                            TranspileOptions().min_block_elements);
  map.lower_bound_elements = placement.lower_bound_elements;
  map.pserver_memory_bytes.assign(map.pservers.size(), 0);
  int64_t next_id = 0;
  std::string model;
  for (size_t index = 0; index < placeables.size(); ++index) {
    Variable& variable = map.variables[index];
    absl::StrAppend(&model, Quote(variable.name), variable.dtype, ShapeText(variable.shape));
    int64_t offset = 0;
    for (const Cut& cut : placement.cuts[index]) {
      const bool is_whole = placement.cuts[index].size() == 1;
      const std::string suffix = is_whole ? "" : absl::StrCat(".block", variable.blocks.size());
      const int64_t size = cut.rows * variable.row_elements();
      variable.blocks.push_back({next_id++, variable.name + suffix, offset, size, cut.pserver});
      offset += size;
      map.pserver_memory_bytes[cut.pserver] += size * variable.element_bytes();
    }
  }
  map.model_fingerprint = HashText(StableHash(model));
  map.fingerprint = PlanFingerprint(map);
}

}  // namespace blockmap
