// Which of a pserver's variables and ops go with which of its blocks.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "blockmap/block_map.h"
#include "plan/program/program.h"

namespace blockmap {

inline constexpr int kNoBlock = -1;

struct BlockOfVariable {
  const Variable* variable = nullptr;
  const Block* block = nullptr;
};

// Blocks are numbered by their place in `owned`.
struct BlockMembers {
  // A block itself, its gradient, its state, and all that is computed from those, except totals.
  absl::flat_hash_map<std::string, int> block_of_variable;
  std::vector<int> block_of_op;  // For the top block's ops.
};

absl::StatusOr<BlockMembers> FindBlockMembers(const BlockMap& map,
                                              std::span<const BlockOfVariable> owned,
                                              const Program& program);

}  // namespace blockmap
