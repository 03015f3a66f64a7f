#include <algorithm>

#include "transpiler/passes/passes.h"
#include "transpiler/passes/transfer_op.h"

namespace blockmap {

void InsertPushes(const NameMaker& names, Model& model) {
  const Dataflow flow(model.trainer);
  std::vector<std::pair<size_t, Op>> pushes;
  for (const Variable& variable : model.map.variables) {
    if (variable.frozen()) continue;
    Op push = TransferOp(variable.push_rows ? kPushRowsOp : kPushOp, variable);
    push.SetInputs("X", {variable.gradient});
    if (variable.pull_rows) {
      push.SetInputs("RowIds", {names.Derived(variable.name, kCompactTableIds)});
    }
    const int value =
        flow.Find(variable.pull_rows ? names.Derived(variable.name, kCompactTable) : variable.name);
    // Readers past the pull want the new value.
    const int pull = variable.pull_rows ? flow.op_count() : flow.LastWriter(value);
    int after = flow.LastWriter(flow.Find(variable.gradient));
    for (const int reader : flow.readers(value)) {
      if (reader < pull) after = std::max(after, reader);
    }
    pushes.emplace_back(after + 1, std::move(push));
  }
  InsertOps(std::move(pushes), model.trainer);
}

}  // namespace blockmap
