#include "transpiler/passes/passes.h"
#include "transpiler/passes/transfer_op.h"

namespace blockmap {

void InsertPulls(Model& model) {
  std::vector<std::pair<size_t, Op>> in_step;
  std::vector<std::pair<size_t, Op>> at_startup;
  if (!model.pushed_scalars.empty()) {
    // No pserver should wait for those that are fed before it updates a block.
    const bool are_fed = model.map.mode == Mode::kSync &&
                         std::ranges::count(model.trainer.top().ops, kUnscaleOp, &Op::type) == 0;
    in_step.emplace_back(are_fed ? 0 : model.ops_before_update,
                         Op{.type = kPushScalarsOp, .inputs = {{"X", model.pushed_scalars}}});
  }
  for (const Variable& variable : model.map.variables) {
    if (variable.pull_rows) continue;
    Op pull = TransferOp(kPullOp, variable);
    pull.SetOutputs("Out", {variable.name});
    in_step.emplace_back(model.ops_before_update, pull);
    at_startup.emplace_back(0, std::move(pull));
  }
  InsertOps(std::move(in_step), model.trainer);
  InsertOps(std::move(at_startup), model.trainer_startup);
}

}  // namespace blockmap
