// What --profile and --previous add to a layout.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/transpile.h"
#include "transpiler/planning/heat.h"
#include "transpiler/planning/placement.h"
#include "transpiler/planning/previous.h"

namespace blockmap {

class Guidance {
 public:
  // Reads the files that `options` names, if any, and adds to the map's warnings.
  static absl::StatusOr<Guidance> Read(const TranspileOptions& options, BlockMap& map);

  // What becomes of `fresh`, the policy's own layout, for the map's count of pservers or another.
  Placement Apply(const std::vector<Placeable>& variables, int pservers, Placement fresh) const;
  // Once the map has the blocks of `placement`: states their traffic, and logs what moves.
  void Report(const std::vector<Placeable>& variables, const Placement& placement,
              BlockMap& map) const;

 private:
  Policy policy_ = Policy::kBalanced;
  int64_t min_block_elements_ = 0;
  std::vector<Heat> traffic_;
  std::optional<Inheritance> previous_;
};

}  // namespace blockmap
