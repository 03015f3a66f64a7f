// Which of a pserver's variables and ops go with which of its blocks.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "plan/program/program.h"
#include "runtime/memory/arenas.h"

namespace blockmap::update {

inline constexpr int kNoBlock = -1;

struct BlockMembers {
  // A block itself, its gradient, its state, and all that is computed from those, except totals.
  absl::flat_hash_map<std::string, int> block_of_variable;
  std::vector<int> block_of_op;  // For the top block's ops.
};

absl::StatusOr<BlockMembers> FindBlockMembers(const BlockMap& map, const PserverArena& arena,
                                              const Program& program);

}  // namespace blockmap::update
