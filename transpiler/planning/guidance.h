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
  // Reads the files that `options` names, if any, and adds to the map's warnings. `running` is the
  // map of a running job, which takes the place of --previous, or null.
  static absl::StatusOr<Guidance> Read(const TranspileOptions& options, const BlockMap* running,
                                       BlockMap& map);

  // What becomes of `fresh`, the policy's own layout, with its replicas. `hosts` has the number of
  // the host of each pserver, for the map's count of them or another.
  Placement Apply(const std::vector<Placeable>& variables, std::vector<int> hosts,
                  Placement fresh) const;
  // Once the map has the blocks of `placement`: states their traffic, and logs what has moved since
  // the map of --previous.
  void Report(const std::vector<Placeable>& variables, const Placement& placement,
              BlockMap& map) const;

 private:
  // The previous layout, as it stands to this count of pservers.
  Inheritance PreviousFor(int pservers) const;

  Policy policy_ = Policy::kBalanced;
  int replicas_ = 1;
  int64_t min_block_elements_ = 0;
  std::vector<Heat> traffic_;
  std::optional<Inheritance> previous_;
  bool logs_moves_ = false;
};

}  // namespace blockmap
