// Where an earlier map has the rows of this one.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "blockmap/block_map.h"
#include "transpiler/planning/placement.h"

namespace blockmap {

struct Inheritance {
  // By variable, tiling it. An owner past the last pserver has left, and kNobody's rows are new.
  std::vector<std::vector<Cut>> cuts;
  std::vector<bool> is_new;  // By pserver.
  bool had_profile = false;
  // Like `cuts`, with the rows' replicas, so that neighbours here may share their first owner.
  std::vector<std::vector<Cut>> copies;
};

enum class PserverMatching {
  kByEndpoint,  // And the rest in order.
  kByIndex,
};

// Variables are matched by name, and keep the rows that both maps have if a row has the same shape
// and type. `earlier_name` is for the message if that map is broken.
absl::StatusOr<Inheritance> Inherit(const BlockMap& earlier, absl::string_view earlier_name,
                                    PserverMatching matching, const BlockMap& map);

// A sentence for the log.
std::string DescribeMoves(const Inheritance& before, const Placement& after, const BlockMap& map);

}  // namespace blockmap
