// Moving ops between programs, and naming the variables that passes add.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "plan/program/program.h"

namespace blockmap {

// Appends `op`, which comes from `from`, to block `block` of `to`, with copies of its sub-blocks.
void AppendOp(const Program& from, Op op, Program& to, int block = 0);

// Keeps the top block's ops that `keep` marks, and the sub-blocks that those run.
void KeepOps(const std::vector<bool>& keep, Program& program);

// Inserts each op ahead of the top block's op that now has the paired index, in the order given.
void InsertOps(std::vector<std::pair<size_t, Op>> insertions, Program& program);

// In all of the op's slots. For an op of PIR it notes the change, which writing the op needs.
void RenameInOp(const std::string& name, const std::string& new_name, Op& op);
// It holds pairs of those two names.
inline constexpr const char* kRenamedAttribute = "blockmap_renamed";

// Names that cannot clash with the user's, or with each other.
class NameMaker {
 public:
  NameMaker(const Program& main, const Program& startup);

  // ".block3"
  std::string BlockSuffix(size_t index) const;
  // "table@blockmap.rows"
  std::string Derived(absl::string_view base, absl::string_view purpose) const;

 private:
  // Each has more trailing underscores than it has anywhere in the user's names, so usually none.
  std::string block_marker_ = ".block";
  std::string derived_marker_ = "@blockmap";
};

}  // namespace blockmap
