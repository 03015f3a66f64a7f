#include "transpiler/pir/update.h"

#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/op_traits.h"
#include "plan/program/dataflow.h"

namespace blockmap {
namespace {

constexpr const char* kReadsPowersFirst = "blockmap_reads_powers_first";

const Op* FindPirOp(const Program& program) {
  const auto found = std::ranges::find_if(
      program.top().ops, [](const Op& op) { return absl::StrContains(op.type, "."); });
  return found == program.top().ops.end() ? nullptr : &*found;
}

// The first persistable that the op's results lead to.
std::string PersistableAfter(const Op& first, const Program& program) {
  const Dataflow flow(program);
  for (int op = static_cast<int>(&first - program.top().ops.data()); !flow.writes(op).empty();) {
    const int var = flow.writes(op).front();
    const auto reader = std::ranges::upper_bound(flow.readers(var), op);
    if (flow.persistable(var) || reader == flow.readers(var).end()) return Quote(flow.name(var));
    op = *reader;
  }
  return "a parameter";
}

bool KeepsZeros(const Op& op, const Dataflow& flow) {
  if (op.type == "elementwise_mul") return flow.scalar(flow.Find(op.Input("Y")));
  return IsOneOf(op.type, {"assign", "cast", "clip_by_norm"}) ||
         (op.type == "scale" && op.GetFloat("bias") == 0);
}

// PIR's Adam ignores its lazy_mode, but a hashed table has no rows for the keys that it would move.
bool LeavesOtherRows(const Op& optimizer, const Variable& table) {
  if (optimizer.type != "adam") return IsOneOf(optimizer.type, {"sgd", "adagrad", "ftrl"});
  return optimizer.GetBool("lazy_mode") && (table.hashing || optimizer.pir_op < 0);
}

// Null unless that is the gradient's only use, apart from norms and factors on its way there.
Op* LazyOptimizerOf(const Variable& table, const Dataflow& flow, std::vector<Op>& ops) {
  int var = flow.Find(table.gradient);
  for (int writer = Dataflow::kNone;;) {
    std::vector<int> readers(flow.readers(var).begin(), flow.readers(var).end());
    std::erase_if(readers, [&](int op) { return ops[op].type == "squared_l2_norm"; });
    if (readers.size() != 1 || readers[0] <= writer) return nullptr;
    Op& op = ops[writer = readers[0]];
    if (IsOptimizer(op)) return LeavesOtherRows(op, table) ? &op : nullptr;
    if (!KeepsZeros(op, flow) || flow.writes(writer).size() != 1) return nullptr;
    var = flow.writes(writer).front();
  }
}

}  // namespace

absl::Status CheckUpdateIsRaised(const Model& model) {
  if (const Op* op = FindPirOp(model.update)) {
    return BadInput("pservers cannot run op ", Quote(op->type), ", which is part of the update of ",
                    PersistableAfter(*op, model.update), "; leave it out, or train in dynamic ",
                    "mode, where trainers run what pservers cannot");
  }
  if (const Op* op = FindPirOp(model.update_startup)) {
    return BadInput("pservers cannot run op ", Quote(op->type), ", which initialises ",
                    PersistableAfter(*op, model.update_startup), "; use another initializer, or ",
                    "run the startup program before you make a DistributedExecutor");
  }
  return absl::OkStatus();
}

void DeclareRowGradients(Model& model) {
  const Dataflow flow(model.update);
  for (const Variable& table : model.map.variables) {
    if (!table.pull_rows || table.frozen()) continue;
    Op* const optimizer = LazyOptimizerOf(table, flow, model.update.top().ops);
    if (optimizer == nullptr) continue;
    if (optimizer->type == "adam") optimizer->SetAttr(BoolAttr(kReadsPowersFirst, true));
    Var& gradient = model.update.top().vars[flow.Find(table.gradient)];
    gradient.desc =
        TensorVar("", gradient.dtype(), gradient.shape(), proto::VarType::SELECTED_ROWS).desc;
  }
}

}  // namespace blockmap
