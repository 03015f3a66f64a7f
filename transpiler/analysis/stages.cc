#include "transpiler/analysis/stages.h"

#include <algorithm>

#include "plan/plan.h"

namespace blockmap {

std::vector<int> AssignStages(const Program& update, const Dataflow& flow) {
  const auto reduces = [&](int op) { return update.top().ops[op].type == kReduceOp; };
  std::vector<int> stages(flow.op_count(), 0);

  std::vector<int> readable_from(flow.var_count(), 0);
  std::vector<int> writable_from(flow.var_count(), 0);
  int last_stage = 0;
  for (int op = 0; op < flow.op_count(); ++op) {
    int& stage = stages[op];
    for (const Dataflow::Read read : flow.reads(op))
      stage = std::max(stage, readable_from[read.var]);
    if (!reduces(op)) {
      for (const int var : flow.writes(op)) stage = std::max(stage, writable_from[var]);
    }
    for (const Dataflow::Read read : flow.reads(op)) {
      writable_from[read.var] = std::max(writable_from[read.var], stage);
    }
    for (const int var : flow.writes(op)) {
      writable_from[var] = std::max(writable_from[var], stage);
      readable_from[var] = std::max(readable_from[var], reduces(op) ? stage + 1 : stage);
      last_stage = std::max(last_stage, readable_from[var]);
    }
  }

  std::vector<int> next_read(flow.var_count(), last_stage);
  std::vector<int> next_write(flow.var_count(), last_stage);
  for (int op = flow.op_count() - 1; op >= 0; --op) {
    if (!reduces(op)) {
      int stage = last_stage;
      for (const Dataflow::Read read : flow.reads(op))
        stage = std::min(stage, next_write[read.var]);
      for (const int var : flow.writes(op))
        stage = std::min({stage, next_read[var], next_write[var]});
      stages[op] = stage;
    }
    for (const Dataflow::Read read : flow.reads(op)) {
      next_read[read.var] = std::min(next_read[read.var], stages[op]);
    }
    for (const int var : flow.writes(op)) next_write[var] = std::min(next_write[var], stages[op]);
  }
  return stages;
}

}  // namespace blockmap
