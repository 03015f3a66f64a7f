#include "absl/strings/str_cat.h"
#include "plan/op_traits.h"
#include "transpiler/passes/passes.h"

namespace blockmap {
namespace {

// The ops whose values a trainer can compute alone, from gradients, fed scalars and constants.
std::vector<bool> ComputableOnTrainer(const std::vector<Op>& ops, const Dataflow& flow) {
  std::vector<bool> computable(ops.size(), false);
  std::vector<bool> total_needs_pserver(flow.var_count(), false);
  for (int op = 0; op < flow.op_count(); ++op) {
    const OpAction action = ActionOf(ops[op]);
    const bool reduces = ops[op].type == kReduceOp;
    const auto is_at_hand = [&](Dataflow::Read read) {
      return !flow.persistable(read.var) && !total_needs_pserver[read.var] &&
             (read.writer == Dataflow::kNone || computable[read.writer]);
    };
    // A trainer's PIR has no place for an op of the update but our own.
    const bool can_be_copied =
        ops[op].pir_op < 0 && (action == OpAction::kPerElement || action == OpAction::kFill);
    computable[op] =
        (reduces || can_be_copied) && std::ranges::all_of(flow.reads(op), is_at_hand) &&
        std::ranges::none_of(flow.writes(op), [&](int var) { return flow.persistable(var); });
    if (reduces && !computable[op]) total_needs_pserver[flow.writes(op).front()] = true;
  }
  for (int op = 0; op < flow.op_count(); ++op) {
    if (ops[op].type == kReduceOp && total_needs_pserver[flow.writes(op).front()]) {
      computable[op] = false;
    }
  }
  return computable;
}

}  // namespace

void ReduceGradientsOnTrainer(const NameMaker& names, Model& model) {
  std::vector<Op>& ops = model.update.top().ops;
  const auto is_reduce = [](const Op& op) { return op.type == kReduceOp; };
  if (std::ranges::none_of(ops, is_reduce)) return;
  const Dataflow flow(model.update);
  const std::vector<bool> computable = ComputableOnTrainer(ops, flow);

  // An op is copied if a moved total needs it, and stays unless that was its only use.
  std::vector<bool> copied(ops.size(), false);
  std::vector<bool> stays(ops.size(), false);
  for (int op = flow.op_count() - 1; op >= 0; --op) {
    if (is_reduce(ops[op])) {
      copied[op] = computable[op];
      stays[op] = !computable[op];
    } else if (!copied[op]) {
      stays[op] = true;
    }
    for (const Dataflow::Read read : flow.reads(op)) {
      if (read.writer == Dataflow::kNone) continue;
      copied[read.writer] = copied[read.writer] || copied[op];
      stays[read.writer] = stays[read.writer] || stays[op];
    }
  }

  // Copies write under names of their own, since clipping in place would spoil a pushed gradient.
  std::vector<std::pair<size_t, Op>> insertions;
  std::vector<Var>& trainer_vars = model.trainer.top().vars;
  for (int index = 0; index < flow.op_count(); ++index) {
    if (!copied[index]) continue;
    const auto name_from = [&](const std::string& name, int writer) {
      const bool keeps_name = writer == Dataflow::kNone || is_reduce(ops[writer]);
      return keeps_name ? name : names.Derived(name, absl::StrCat("own", writer));
    };
    Op copy = ops[index];
    ForEachArg(copy.inputs,
               [&](std::string& name) { name = name_from(name, flow.WriterOf(name, index)); });
    ForEachArg(copy.outputs, [&](std::string& name) { name = name_from(name, index); });
    for (const int var : flow.writes(index)) {
      const Var& declared = *flow.declaration(var);
      if (is_reduce(copy) && flow.writers(var).front() != index) continue;
      trainer_vars.push_back(declared.WithName(name_from(declared.name, index)));
      if (is_reduce(copy)) model.pushed_scalars.push_back(declared.name);
    }
    insertions.emplace_back(model.ops_before_update, std::move(copy));
  }
  model.ops_before_update += insertions.size();
  InsertOps(std::move(insertions), model.trainer);
  KeepOps(stays, model.update);
}

}  // namespace blockmap
