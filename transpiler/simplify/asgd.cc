#include "base/one_of.h"
#include "plan/program/dataflow.h"
#include "transpiler/simplify/simplify.h"

namespace blockmap {
namespace {

bool IsAsgd(const Op& op) { return op.type == "asgd"; }

// The ops that pick a gradient from the history and count steps, and those that put it back.
std::vector<bool> HistoryOps(const std::vector<Op>& ops, const Dataflow& flow) {
  std::vector<bool> is_of_history(flow.var_count(), false);
  std::vector<bool> marked(ops.size(), false);
  for (int op = flow.op_count() - 1; op >= 0; --op) {
    if (IsAsgd(ops[op])) {
      for (const char* slot : {"Y", "N"}) {
        const int var = flow.Find(ops[op].Input(slot));
        if (var != Dataflow::kNone) is_of_history[var] = true;
      }
    } else if (std::ranges::any_of(flow.writes(op), [&](int var) { return is_of_history[var]; })) {
      marked[op] = true;
      for (const Dataflow::Read read : flow.reads(op)) is_of_history[read.var] = true;
    }
  }
  for (int op = 0; op < flow.op_count(); ++op) {
    const auto follows = [&](Dataflow::Read read) { return is_of_history[read.var]; };
    if (IsAsgd(ops[op]) || std::ranges::none_of(flow.reads(op), follows)) continue;
    marked[op] = true;
    for (const int var : flow.writes(op)) is_of_history[var] = true;
  }
  return marked;
}

}  // namespace

bool RestateAsgd(Program& main) {
  std::vector<Op>& ops = main.top().ops;
  if (std::ranges::none_of(ops, IsAsgd)) return false;
  const Dataflow flow(main);
  std::vector<bool> keep = HistoryOps(ops, flow);
  const auto is_counter = [&](int var) {
    return flow.persistable(var) && flow.declaration(var)->dtype() == proto::VarType::INT64;
  };
  for (int op = 0; op < flow.op_count(); ++op) {
    if (keep[op] && std::ranges::any_of(flow.writes(op), is_counter)) return false;
  }
  keep.flip();
  for (Op& op : ops) {
    if (!IsAsgd(op)) continue;
    op.type = "sgd";
    const auto is_state = [](const Slot& slot) {
      return IsOneOf(slot.name, {"D", "Y", "N", "DOut", "YOut"});
    };
    std::erase_if(op.inputs, is_state);
    std::erase_if(op.outputs, is_state);
  }
  KeepOps(keep, main);
  return true;
}

}  // namespace blockmap
