#include "transpiler/analysis/fingerprint.h"

#include "base/hash.h"
#include "plan/op_traits.h"

namespace blockmap {
namespace {

// Parts whose order means nothing are hashed one by one and added.
uint64_t HashSlots(const std::vector<Slot>& slots, bool args_are_a_set) {
  uint64_t sum = 0;
  for (const Slot& slot : slots) {
    const uint64_t name = StableHash(slot.name);
    for (size_t index = 0; index < slot.args.size(); ++index) {
      sum += StableHash(slot.args[index], args_are_a_set ? name : name + index);
    }
  }
  return sum;
}

uint64_t HashOp(const Op& op) {
  uint64_t attrs = 0;
  for (const Attr& attr : op.attrs) {
    if (!IsOneOf(attr->name(), {"op_callstack", "op_namescope", "op_role_var", "op_device"})) {
      attrs += StableHash(attr.bytes());
    }
  }
  // Paddle lists what a sub-block uses from a Python set, whose order changes from run to run.
  const bool unordered = !op.SubBlocks().empty();
  return SequenceHash()
      .Add(op.type)
      .Add(HashSlots(op.inputs, unordered))
      .Add(HashSlots(op.outputs, unordered))
      .Add(attrs)
      .value();
}

}  // namespace

std::string ModelFingerprint(const Program& main, const Program& startup) {
  SequenceHash hash;
  hash.Add(uint64_t{IsFromPaddle2OrLater(main)});
  for (const Program* program : {&main, &startup}) {
    for (const OpBlock& block : program->blocks) {
      uint64_t vars = 0;
      for (const Var& var : block.vars) vars += StableHash(var.name, StableHash(var.desc.bytes()));
      hash.Add(vars).Add(block.ops.size());
      for (const Op& op : block.ops) hash.Add(HashOp(op));
    }
  }
  return HashText(hash.value());
}

}  // namespace blockmap
