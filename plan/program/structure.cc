#include "plan/program/structure.h"

#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/program/rank.h"

namespace blockmap {
namespace {

template <typename... Pieces>
absl::Status Damaged(const Pieces&... pieces) {
  return BadInput("the program is damaged: ", pieces..., "; save it again from Paddle");
}

absl::Status CheckVariables(const OpBlock& block) {
  absl::flat_hash_set<absl::string_view> names;
  names.reserve(block.vars.size());
  for (const Var& var : block.vars) {
    if (!IsUtf8(var.name)) {
      return BadInput("the name of variable ", Quote(var.name),
                      " is not UTF-8, so a block map could not hold it; rename it");
    }
    if (var.is_tensor() && var.shape().size() > kMaxRank) {
      return BadInput("variable ", Quote(var.name), " has ", var.shape().size(),
                      " dimensions, and the limit is ", kMaxRank, "; reshape it");
    }
    if (!names.insert(var.name).second) {
      return Damaged("block ", block.header.idx(), " declares ", Quote(var.name), " twice");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckStructure(const Program& program) {
  const int count = static_cast<int>(program.blocks.size());
  if (count == 0) return Damaged("it has no blocks");
  std::vector<int> depth(count, 0);
  std::vector<bool> has_caller(count, false);
  for (int index = 0; index < count; ++index) {
    const OpBlock& block = program.blocks[index];
    if (block.header.idx() != index) {
      return Damaged("block ", index, " is numbered ", block.header.idx());
    }
    if (index > 0) {
      const int parent = block.header.parent_idx();
      const int forward = block.header.forward_block_idx();
      if (parent < 0 || parent >= index || forward < -1 || forward >= count) {
        return Damaged("block ", index, " does not lie within an earlier block");
      }
      depth[index] = std::max(depth[index], depth[parent] + 1);
    }
    if (depth[index] > kMaxNesting) {
      return BadInput("blocks are nested past the limit of ", kMaxNesting, " levels");
    }
    RETURN_IF_ERROR(CheckVariables(block));
    for (const Op& op : block.ops) {
      for (const int sub_block : op.SubBlocks()) {
        if (sub_block <= index || sub_block >= count || has_caller[sub_block]) {
          return Damaged("op ", Quote(op.type), " runs block ", sub_block,
                         ", which is missing or is not its own");
        }
        has_caller[sub_block] = true;
        depth[sub_block] = depth[index] + 1;
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace blockmap
