#include <set>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/op_traits.h"
#include "transpiler/analysis/tables.h"
#include "transpiler/fluid/stock_ops.h"
#include "transpiler/fluid/target.h"

namespace blockmap::fluid {
namespace {

// Stock would run each of these without a word, and compute something else.
std::vector<const char*> OtherMaths(const Op& op, bool paddle2_or_later) {
  std::vector<const char*> found;
  const auto note = [&](bool applies, const char* what) {
    if (applies) found.push_back(what);
  };
  const bool is_adam = op.type == "adam";
  note(is_adam && paddle2_or_later, "an epsilon that is scaled by the bias correction");
  note(is_adam && op.Output("Beta1PowOut").empty(), "beta powers that other ops advance");
  note(op.type == "lamb" && paddle2_or_later, "bias correction");
  note(op.type == "adadelta" && paddle2_or_later, "the step as Paddle 2 computes it");
  note(op.type == "lars_momentum" && paddle2_or_later, "Paddle 2's epsilon and list of decays");
  note(!op.GetString("regularization_method").empty(), "a regularizer folded into it");
  note(op.GetFloat("rescale_grad", 1) != 1, "rescale_grad");
  note(op.GetBool("amsgrad"), "amsgrad");
  note(op.GetBool("multi_precision"), "multi_precision");
  return found;
}

class Obstacles {
 public:
  explicit Obstacles(bool paddle2_or_later) : paddle2_or_later_(paddle2_or_later) {}

  void Scan(const Program& program) {
    for (const OpBlock& block : program.blocks) {
      for (const Op& op : block.ops) ScanOp(op);
      for (const Var& var : block.vars) ScanVar(var);
    }
  }

  void ScanGradients(const Program& update) {
    const Dataflow flow(update);
    for (const Op& op : update.top().ops) {
      const Var* gradient = op.type == "ftrl" ? flow.Declaration(op.Input("Grad")) : nullptr;
      if (gradient == nullptr || !gradient->is_sparse()) continue;
      NoteVariable("op 'ftrl' on sparse gradients", gradient->name);
    }
  }

  void ScanServed(const Variable& variable) {
    if (IsOneOf(variable.dtype, {"float32", "float64"})) return;
    NoteVariable(absl::StrCat("pservers for ", variable.dtype, " parameters"), variable.name);
  }

  std::vector<std::string> Lines() const {
    std::vector<std::string> lines;
    if (!ops_.empty()) lines.push_back(absl::StrCat("the ops ", absl::StrJoin(ops_, ", ")));
    lines.insert(lines.end(), reasons_.begin(), reasons_.end());
    return lines;
  }

 private:
  void ScanOp(const Op& op) {
    if (!IsStockOp(op.type)) {
      ops_.insert(Quote(op.type));
      return;
    }
    for (const Attr& attr : op.attrs) {
      if (attr->has_type() && attr->type() <= proto::LONGS) continue;
      const std::string type = attr->has_type() ? proto::AttrType_Name(attr->type()) : "unknown";
      reasons_.insert(absl::StrCat("the attribute type ", type, " (", Quote(attr->name()),
                                   " of op ", Quote(op.type), ")"));
    }
    if (!IsOptimizer(op)) return;
    for (const char* maths : OtherMaths(op, paddle2_or_later_)) {
      reasons_.insert(absl::StrCat("op ", Quote(op.type), " with ", maths));
    }
  }

  void ScanVar(const Var& var) {
    if (var.kind() > proto::VarType::INT8) {
      NoteVariable(absl::StrCat("variables of kind ", proto::VarType::Type_Name(var.kind())),
                   var.name);
    }
    if (!var.is_tensor()) return;
    if (var.dtype() > proto::VarType::INT8) {
      NoteVariable(absl::StrCat("the data type ", DataTypeName(var.dtype())), var.name);
    }
    // In Paddle 1 an empty shape only means that nothing inferred one.
    if (paddle2_or_later_ && var.shape().empty()) NoteVariable("0-d variables", var.name);
  }

  void NoteVariable(const std::string& reason, const std::string& example) {
    if (!has_example_.insert(reason).second) return;
    reasons_.insert(absl::StrCat(reason, " (such as ", Quote(example), ")"));
  }

  const bool paddle2_or_later_;
  std::set<std::string> ops_;
  std::set<std::string> reasons_;
  std::set<std::string> has_example_;
};

}  // namespace

absl::Status CheckCompatible(Model& model) {
  const bool paddle2_or_later = IsFromPaddle2OrLater(model.trainer);
  Obstacles obstacles(paddle2_or_later);
  for (const Program* program :
       {&model.trainer, &model.trainer_startup, &model.update, &model.update_startup}) {
    obstacles.Scan(*program);
  }
  obstacles.ScanGradients(model.update);
  for (const Variable& variable : model.map.variables) obstacles.ScanServed(variable);
  if (const std::vector<std::string> lines = obstacles.Lines(); !lines.empty()) {
    return BadInput("the program cannot run on Paddle 1.8.5, which lacks:\n  ",
                    absl::StrJoin(lines, "\n  "),
                    "\nbuild it with Paddle 1.8, or use --target native");
  }
  if (paddle2_or_later) {
    model.map.warnings.emplace_back(
        "Paddle 2 or later wrote the program; 1.8.5 has all of its ops, but ignores any input or "
        "attribute that they gained since");
  }
  return absl::OkStatus();
}

absl::Status RestrictTables(Model& model, std::vector<Constraint>& constraints) {
  const std::vector<std::string> distributed = DistributedTables(model.trainer);
  for (size_t index = 0; index < constraints.size(); ++index) {
    Variable& table = model.map.variables[index];
    if (!(table.push_rows || table.pull_rows) || table.dtype == "float32") continue;
    constexpr const char* kReason = "Paddle 1.8.5 splits and fetches rows of float32 only";
    if (std::ranges::find(distributed, table.name) != distributed.end()) {
      return BadInput("table ", Quote(table.name), " is distributed and ", table.dtype, ", but ",
                      kReason,
                      "; make it float32, set is_distributed=False or use --target native");
    }
    if (constraints[index].whole_reason.empty()) constraints[index].whole_reason = kReason;
    if (std::exchange(table.pull_rows, false)) table.pulled_whole_reason = kReason;
  }
  return absl::OkStatus();
}

}  // namespace blockmap::fluid
