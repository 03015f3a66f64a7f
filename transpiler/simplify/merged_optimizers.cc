#include "absl/strings/strip.h"
#include "plan/op_traits.h"
#include "transpiler/simplify/simplify.h"

namespace blockmap {
namespace {

bool IsMerged(const Op& op) { return IsOneOf(op.type, {"merged_adam", "merged_momentum"}); }

// A slot has an argument for each parameter, or one that they share.
Op OptimizerOf(const Op& merged, int index) {
  Op op = merged;
  op.type = std::string(absl::StripPrefix(merged.type, "merged_"));
  for (std::vector<Slot>* slots : {&op.inputs, &op.outputs}) {
    for (Slot& slot : *slots) {
      if (slot.args.size() == merged.Inputs("Param").size()) slot.args = {slot.args[index]};
    }
  }
  if (op.type != "momentum") return op;
  const std::vector<std::string> methods = merged.GetStrings("regularization_method");
  const proto::AttrDesc* factors = merged.FindAttr("regularization_coeff");
  const bool decays =
      index < std::ssize(methods) && factors != nullptr && index < factors->floats_size();
  op.SetAttr(StringAttr("regularization_method", decays ? methods[index] : ""));
  op.SetAttr(FloatAttr("regularization_coeff", decays ? factors->floats(index) : 0));
  return op;
}

}  // namespace

void SplitMergedOptimizers(Program& main) {
  for (OpBlock& block : main.blocks) {
    if (std::ranges::none_of(block.ops, IsMerged)) continue;
    std::vector<Op> ops;
    for (Op& op : block.ops) {
      if (!IsMerged(op) || !op.SubBlocks().empty()) {
        ops.push_back(std::move(op));
        continue;
      }
      for (int i = 0; i < std::ssize(op.Inputs("Param")); ++i) ops.push_back(OptimizerOf(op, i));
    }
    block.ops = std::move(ops);
  }
}

}  // namespace blockmap
