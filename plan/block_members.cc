#include "plan/block_members.h"

#include "base/status.h"
#include "base/text.h"
#include "plan/plan.h"

namespace blockmap {
namespace {

// An op need not list what its sub-blocks read.
template <typename Visit>
void ForEachName(const Program& program, const Op& op, const Visit& visit) {
  ForEachArg(op.inputs, visit);
  ForEachArg(op.outputs, visit);
  for (const int index : op.SubBlocks()) {
    for (const Op& inner : program.blocks[index].ops) ForEachName(program, inner, visit);
  }
}

}  // namespace

absl::StatusOr<BlockMembers> FindBlockMembers(const BlockMap& map,
                                              std::span<const BlockOfVariable> owned,
                                              const Program& program) {
  absl::flat_hash_map<absl::string_view, std::vector<absl::string_view>> state_of;
  for (const Persistable& each : map.persistables) {
    if (each.kind == PersistableClass::kState) state_of[each.parameter].emplace_back(each.name);
  }
  BlockMembers members;
  auto& block_of = members.block_of_variable;
  for (int index = 0; index < std::ssize(owned); ++index) {
    const Variable& variable = *owned[index].variable;
    const absl::string_view suffix = BlockSuffix(variable, *owned[index].block);
    block_of[owned[index].block->name] = index;
    if (!variable.frozen()) block_of[absl::StrCat(variable.gradient, suffix)] = index;
    for (const auto state : state_of[variable.name]) block_of[absl::StrCat(state, suffix)] = index;
  }

  const std::vector<Op>& ops = program.top().ops;
  members.block_of_op.assign(ops.size(), kNoBlock);
  // An op may fill a variable before a later op ties it to a block, so this runs to a fixed point.
  for (bool grew = true; grew;) {
    const size_t known = block_of.size();
    for (size_t index = 0; index < ops.size(); ++index) {
      int& block = members.block_of_op[index];
      int other = kNoBlock;
      ForEachName(program, ops[index], [&](const std::string& name) {
        const auto found = block_of.find(name);
        if (found == block_of.end()) return;
        (block == kNoBlock || block == found->second ? block : other) = found->second;
      });
      if (other != kNoBlock) {
        return BadInput("a pserver cannot run the op ", Quote(ops[index].type), ", which joins ",
                        Quote(owned[block].variable->name), " and ",
                        Quote(owned[other].variable->name));
      }
      if (block == kNoBlock || ops[index].type == kReduceOp) continue;
      ForEachArg(ops[index].outputs, [&](const std::string& name) { block_of[name] = block; });
    }
    grew = block_of.size() > known;
  }
  return members;
}

}  // namespace blockmap
