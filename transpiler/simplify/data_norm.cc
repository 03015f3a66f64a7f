#include "transpiler/simplify/simplify.h"

namespace blockmap {

void DetachDataNormStatistics(const NameMaker& names, Program& main) {
  std::vector<Var>& vars = main.top().vars;
  for (Op& op : main.top().ops) {
    if (op.type != "data_norm_grad") continue;
    // Paddle demands the slots.
    for (const char* slot : {"BatchSize", "BatchSum", "BatchSquareSum"}) {
      const auto statistic = std::ranges::find(vars, op.Output(slot), &Var::name);
      if (statistic == vars.end()) continue;
      Var unused = statistic->WithName(names.Derived(statistic->name, "unused"));
      op.SetOutputs(slot, {unused.name});
      if (std::ranges::find(vars, unused.name, &Var::name) != vars.end()) continue;
      vars.push_back(unused.WithPersistable(false));
    }
  }
}

}  // namespace blockmap
