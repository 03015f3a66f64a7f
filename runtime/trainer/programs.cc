#include "runtime/trainer/programs.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/folder.h"
#include "plan/plan.h"
#include "plan/program/dataflow.h"
#include "plan/program/edit.h"
#include "runtime/executor/elements.h"
#include "runtime/executor/executor.h"
#include "runtime/job/options.h"
#include "runtime/trainer/transfers.h"

namespace blockmap {
namespace {

constexpr const char* kUseOwnTrainer =
    "; a trainer of your own can run this plan through the client";

absl::Status CheckSupported(const TrainerPrograms& programs) {
  std::set<std::string> missing;
  for (const Program* program : {&programs.startup, &programs.step}) {
    for (const Op& op : program->top().ops) {
      if (!IsTransfer(op)) AddMissingOps(*program, op, missing);
    }
  }
  if (!missing.empty()) {
    const auto name = [](std::string* text, const std::string& type) { *text += QuoteIfOdd(type); };
    return BadInput("the built-in trainer lacks ", Counted(std::ssize(missing), "op"),
                    " of this program: ", absl::StrJoin(missing, ", ", name), kUseOwnTrainer);
  }
  for (const Variable& variable : programs.map.variables) {
    if (!IsFloat(DataTypeNamed(variable.dtype).value_or(proto::VarType::RAW))) {
      return BadInput("the built-in trainer works in float32 and float64, and ",
                      Quote(variable.name), " is ", variable.dtype, kUseOwnTrainer);
    }
  }
  return absl::OkStatus();
}

Program IdleStep(const BlockMap& map, const Program& step) {
  const Dataflow flow(step);
  std::vector<bool> is_at_hand(flow.var_count());
  for (int var = 0; var < flow.var_count(); ++var) is_at_hand[var] = flow.persistable(var);
  for (const Variable& variable : map.variables) {
    if (const int var = flow.Find(variable.name); var != Dataflow::kNone) is_at_hand[var] = false;
  }
  std::vector<bool> keep(flow.op_count());
  for (int op = 0; op < flow.op_count(); ++op) {
    keep[op] = !IsTransfer(step.top().ops[op]) &&
               std::ranges::all_of(flow.reads(op), [&](auto read) { return is_at_hand[read.var]; });
    for (const int var : flow.writes(op)) is_at_hand[var] = keep[op];
  }
  Program idle = step;
  KeepOps(keep, idle);
  return idle;
}

Program Evaluation(const BlockMap& map, const Program& step) {
  const Dataflow flow(step);
  std::vector<bool> keep(flow.op_count(), false);
  const auto need = [&](int op) {
    if (op == Dataflow::kNone) return;
    keep[op] =
        std::ranges::none_of(flow.writes(op), [&](int var) { return flow.persistable(var); });
  };
  if (const int loss = flow.Find(map.loss); loss != Dataflow::kNone) need(flow.LastWriter(loss));
  for (int op = flow.op_count() - 1; op >= 0; --op) {
    if (!keep[op]) continue;
    for (const Dataflow::Read read : flow.reads(op)) need(read.writer);
  }
  Program evaluation = step;
  KeepOps(keep, evaluation);
  for (OpBlock& block : evaluation.blocks) {
    for (Op& op : block.ops) op.SetAttr(BoolAttr("is_test", true));
  }
  return evaluation;
}

Program Prefetch(const Program& step) {
  const Dataflow flow(step);
  const std::vector<Op>& ops = step.top().ops;
  std::vector<bool> needs_only_batch(flow.op_count(), false);
  std::vector<bool> keep(flow.op_count(), false);
  for (int op = 0; op < flow.op_count(); ++op) {
    const auto is_at_hand = [&](Dataflow::Read read) {
      return !flow.persistable(read.var) &&
             (read.writer == Dataflow::kNone || needs_only_batch[read.writer]);
    };
    const bool can_run =
        std::ranges::all_of(flow.reads(op), is_at_hand) &&
        std::ranges::none_of(flow.writes(op), [&](int var) { return flow.persistable(var); });
    keep[op] = can_run && ops[op].type == kPullRowsOp;
    needs_only_batch[op] = can_run && !IsTransfer(ops[op]);
  }
  for (int op = flow.op_count() - 1; op >= 0; --op) {
    for (const Dataflow::Read read : flow.reads(op)) {
      if (keep[op] && read.writer != Dataflow::kNone) keep[read.writer] = true;
    }
  }
  Program prefetch = step;
  KeepOps(keep, prefetch);
  return prefetch;
}

}  // namespace

absl::StatusOr<TrainerPrograms> ReadTrainerPrograms(const JobOptions& job) {
  TrainerPrograms programs;
  ASSIGN_OR_RETURN(programs.map, ReadJobMap(job));
  const std::string stem = TrainerStem(Target::kNative, 0);
  ASSIGN_OR_RETURN(programs.startup,
                   ReadPlanProgram(job.plan, programs.map, stem + kStartupSuffix));
  ASSIGN_OR_RETURN(programs.step, ReadPlanProgram(job.plan, programs.map, stem));
  if (programs.step.pir != nullptr) {
    return BadInput(
        "the built-in trainer runs a ProgramDesc, and this program is PIR; train it with ",
        "blockmap.paddle.DistributedExecutor, under `blockmap launch`");
  }
  // These are how Paddle's own executor takes inputs and gives results.
  std::erase_if(programs.step.top().ops,
                [](const Op& op) { return op.type == "feed" || op.type == "fetch"; });
  RETURN_IF_ERROR(CheckSupported(programs));
  programs.idle_step = IdleStep(programs.map, programs.step);
  programs.evaluation = Evaluation(programs.map, programs.step);
  programs.prefetch = Prefetch(programs.step);
  return programs;
}

}  // namespace blockmap
