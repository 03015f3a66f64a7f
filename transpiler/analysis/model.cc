#include "transpiler/analysis/model.h"

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/op_traits.h"
#include "plan/plan.h"
#include "plan/program/edit.h"
#include "transpiler/analysis/fingerprint.h"
#include "transpiler/analysis/input_checks.h"
#include "transpiler/analysis/loss.h"
#include "transpiler/analysis/persistables.h"
#include "transpiler/analysis/step_split.h"
#include "transpiler/analysis/tables.h"
#include "transpiler/analysis/warnings.h"

namespace blockmap {
namespace {

// A live model's description gives it to the op that stands in for an optimizer of the trainers.
constexpr const char* kTrainerUpdateAttribute = "blockmap_trainer_update";

absl::StatusOr<Variable> DescribeServed(const Var& var) {
  const std::string name = Quote(var.name);
  if (!var.is_tensor() || var.is_sparse() || DataTypeBytes(var.dtype()) == 0) {
    return BadInput("parameter ", name, " is not a dense tensor of numbers; make it one");
  }
  const auto bad = std::ranges::find_if(var.shape(), [](int64_t size) { return size <= 0; });
  if (bad != var.shape().end()) {
    return BadInput("cannot split ", name, " of shape ", ShapeText(var.shape()), ": dimension ",
                    bad - var.shape().begin(), *bad < 0 ? " is unknown" : " is empty",
                    "; give it a fixed shape and save the program again");
  }
  if (!ElementCount(var.shape())) {
    return BadInput("the size of ", name, ", of shape ", ShapeText(var.shape()),
                    ", overflows the limit of 2^50 elements; check its dimensions");
  }
  return Variable{.name = var.name,
                  .shape = {var.shape().begin(), var.shape().end()},
                  .dtype = DataTypeName(var.dtype())};
}

absl::StatusOr<std::vector<Variable>> ServedVariables(const Program& main, const Dataflow& flow,
                                                      const StepSplit& split) {
  std::vector<Variable> variables;
  absl::flat_hash_map<std::string, std::string> trainer_updates;
  for (const Op& op : main.top().ops) {
    if (op.FindAttr(kTrainerUpdateAttribute) == nullptr) continue;
    trainer_updates[op.Input("Param")] = op.GetString(kTrainerUpdateAttribute);
  }
  for (const StepSplit::Parameter& parameter : split.parameters) {
    ASSIGN_OR_RETURN(Variable variable, DescribeServed(*flow.declaration(parameter.var)));
    const Var* gradient = flow.declaration(parameter.gradient);
    if (gradient == nullptr || !gradient->is_tensor() || DataTypeBytes(gradient->dtype()) == 0 ||
        (gradient->is_sparse() && variable.shape.empty())) {
      return BadInput("the gradient of ", Quote(variable.name),
                      " is not declared as a tensor; save the program again from Paddle");
    }
    if (gradient->is_sparse() ? !std::ranges::equal(gradient->shape(), variable.shape)
                              : !DifferOnlyInRank(gradient->shape(), variable.shape)) {
      return BadInput(Quote(variable.name), " has the shape ", ShapeText(variable.shape),
                      " and its gradient ", ShapeText(gradient->shape()),
                      "; build the program again with the shape that you want");
    }
    variable.gradient = gradient->name;
    variable.push_rows = gradient->is_sparse();
    if (auto found = trainer_updates.extract(variable.name)) {
      variable.trainer_update_reason = std::move(found.mapped());
    }
    variables.push_back(std::move(variable));
  }
  for (const std::string& name : DistributedTables(main)) {
    const int var = flow.Find(name);
    if (!flow.persistable(var) || !flow.writers(var).empty()) continue;
    ASSIGN_OR_RETURN(Variable frozen, DescribeServed(*flow.declaration(var)));
    variables.push_back(std::move(frozen));
  }
  int64_t total = 0;
  for (const Variable& variable : variables) {
    total += variable.elements();
    if (total > kMaxElements) {
      return BadInput("the parameters' total size overflows the limit of 2^50 elements at ",
                      Quote(variable.name), "; check their dimensions");
    }
  }
  return variables;
}

void DeclareGradientsLikeParameters(const std::vector<Variable>& variables, Program& main) {
  absl::flat_hash_map<absl::string_view, const Variable*> by_gradient;
  for (const Variable& variable : variables) by_gradient[variable.gradient] = &variable;
  for (Var& var : main.top().vars) {
    const auto found = by_gradient.find(var.name);
    if (found == by_gradient.end() || var.name.empty()) continue;
    if (!std::ranges::equal(var.shape(), found->second->shape))
      var = var.WithShape(found->second->shape);
  }
}

absl::Status SettleLoss(const Loss& loss, std::optional<LossReduction> given, Model& model) {
  BlockMap& map = model.map;
  if (!given && !loss.reduction) {
    return BadInput("cannot tell whether the loss ",
                    loss.name.empty() ? "" : Quote(loss.name) + " ",
                    "is a mean or a sum over samples: ", loss.why_unclear,
                    "; say how trainers' gradients combine with --loss-reduction mean or "
                    "--loss-reduction sum");
  }
  map.loss = loss.name;
  map.loss_reduction = given ? *given : *loss.reduction;
  if (!given) model.loss_weighing = loss.weighing;
  if (!loss.where_samples_meet.empty()) {
    map.warnings.push_back(absl::StrCat(
        "samples meet in ", loss.where_samples_meet,
        "; each trainer sees only its own there, so several may not equal one process"));
  }
  if (given && !loss.weighing.empty()) {
    map.warnings.push_back(
        absl::StrCat("the loss is no plain mean or sum, but gradients combine as a ", Name(*given),
                     ", as asked; without --loss-reduction, trainers would equal one process"));
  } else if (loss.reduction && map.loss_reduction != *loss.reduction) {
    map.warnings.push_back(absl::StrCat("the loss looks like a ", Name(*loss.reduction),
                                        ", but gradients combine as a ", Name(*given),
                                        ", as asked"));
  } else if (loss.averages_sequence_steps) {
    map.warnings.emplace_back(
        "the loss is a mean over the steps of sequences; it equals one process only if each "
        "trainer gives its number of steps as its sample count");
  }
  return absl::OkStatus();
}

std::vector<std::string> SummedStatistics(const Program& main) {
  std::vector<std::string> gradients;
  for (const Op& op : main.top().ops) {
    // With slots, the op divides them by its own counts.
    if (op.type != "data_norm_grad" || op.GetInt("slot_dim", -1) > 0) continue;
    for (const char* slot : {"BatchSize@GRAD", "BatchSum@GRAD", "BatchSquareSum@GRAD"}) {
      if (!op.Output(slot).empty()) gradients.push_back(op.Output(slot));
    }
  }
  return gradients;
}

// Which ops go to each side, and which variables are declared there.
struct Division {
  std::vector<bool> trainer_ops;
  std::vector<bool> pserver_ops;
  std::vector<bool> trainer_vars;
  std::vector<bool> pserver_vars;
};

// Pservers get the variables that their ops use, and the served ones. Trainers keep the rest.
Division Divide(const Dataflow& flow, std::vector<bool> trainer_ops, std::vector<bool> pserver_ops,
                const std::vector<Variable>& served) {
  Division division{std::move(trainer_ops), std::move(pserver_ops)};
  for (int var = 0; var < flow.var_count(); ++var) {
    const auto used_on = [&](const std::vector<bool>& side) {
      const auto is_there = [&](int op) { return side[op]; };
      return std::ranges::any_of(flow.readers(var), is_there) ||
             std::ranges::any_of(flow.writers(var), is_there);
    };
    division.pserver_vars.push_back(used_on(division.pserver_ops));
    division.trainer_vars.push_back(!division.pserver_vars[var] || used_on(division.trainer_ops));
  }
  for (const Variable& variable : served) {
    const int var = flow.Find(variable.name);
    if (var != Dataflow::kNone) division.trainer_vars[var] = division.pserver_vars[var] = true;
  }
  return division;
}

// Leaves the trainers' share in `program` and returns the pservers'.
Program TakePserverShare(const Division& division, Program& program) {
  Program share = EmptyProgramLike(program);
  std::vector<Op>& ops = program.top().ops;
  share.top().ops.reserve(std::ranges::count(division.pserver_ops, true));
  for (size_t op = 0; op < ops.size(); ++op) {
    if (!division.pserver_ops[op]) continue;
    const bool still_needed = division.trainer_ops[op] || !ops[op].SubBlocks().empty();
    AppendOp(program, still_needed ? ops[op] : std::exchange(ops[op], {}), share);
  }
  KeepOps(division.trainer_ops, program);
  std::vector<Var> kept;
  for (size_t index = 0; index < program.top().vars.size(); ++index) {
    Var& var = program.top().vars[index];
    if (division.pserver_vars[index]) share.top().vars.push_back(var);
    if (division.trainer_vars[index]) kept.push_back(std::move(var));
  }
  program.top().vars = std::move(kept);
  return share;
}

absl::Status CheckDeclared(const Dataflow& flow, const Division& division) {
  for (int var = 0; var < flow.var_count(); ++var) {
    if (division.pserver_vars[var] && flow.declaration(var) == nullptr) {
      return BadInput("the program is damaged: it uses ", Quote(flow.name(var)),
                      " and does not declare it; save it again from Paddle");
    }
  }
  return absl::OkStatus();
}

// Pservers initialise the persistables of the update. Trainers initialise their own, run whatever
// else is left, and pull the served variables first.
absl::StatusOr<Division> DivideStartup(const Program& startup, const Model& model) {
  const Dataflow flow(startup);
  std::vector<bool> on_pserver(flow.op_count(), false);
  std::vector<bool> on_trainer(flow.op_count(), false);
  std::vector<bool> is_served(flow.var_count(), false);
  for (const Var& var : model.update.top().vars) {
    if (!var.persistable()) continue;
    RETURN_IF_ERROR(CheckInitialised(var, startup, flow));
    for (const int op : flow.writers(flow.Find(var.name))) on_pserver[op] = true;
  }
  for (const Variable& variable : model.map.variables) is_served[flow.Find(variable.name)] = true;
  for (const Var& var : model.trainer.top().vars) {
    const int made = var.persistable() ? flow.Find(var.name) : Dataflow::kNone;
    if (made == Dataflow::kNone || is_served[made]) continue;
    for (const int op : flow.writers(made)) on_trainer[op] = true;
  }
  for (int op = flow.op_count() - 1; op >= 0; --op) {
    if (!on_pserver[op]) on_trainer[op] = true;
    for (const Dataflow::Read read : flow.reads(op)) {
      if (read.writer == Dataflow::kNone) continue;
      if (on_pserver[op]) on_pserver[read.writer] = true;
      if (on_trainer[op] && !is_served[read.var]) on_trainer[read.writer] = true;
    }
  }
  Division division =
      Divide(flow, std::move(on_trainer), std::move(on_pserver), model.map.variables);
  RETURN_IF_ERROR(CheckDeclared(flow, division));
  return division;
}

absl::StatusOr<Division> DivideStep(const Program& main, std::optional<LossReduction> reduction,
                                    Model& model) {
  const Dataflow flow(main);
  ASSIGN_OR_RETURN(StepSplit split, SplitStep(main, flow));
  ASSIGN_OR_RETURN(model.map.variables, ServedVariables(main, flow, split));
  RETURN_IF_ERROR(SettleLoss(AnalyzeLoss(main, flow, split), reduction, model));
  if (model.map.loss_reduction == LossReduction::kMean) {
    model.loss_weighing.statistics = SummedStatistics(main);
  }
  for (const int var : split.fed_scalars) model.pushed_scalars.emplace_back(flow.name(var));
  model.ops_before_update = std::count(
      split.on_trainer.begin(), split.on_trainer.begin() + split.first_op_after_update, true);
  Division division =
      Divide(flow, std::move(split.on_trainer), std::move(split.on_pserver), model.map.variables);
  for (const int var : split.fed_scalars) division.trainer_vars[var] = true;
  RETURN_IF_ERROR(CheckDeclared(flow, division));
  return division;
}

}  // namespace

absl::StatusOr<Model> BuildModel(Program main, Program startup,
                                 std::optional<LossReduction> loss_reduction) {
  RETURN_IF_ERROR(CheckIsTrainingProgram(main, &startup));
  RETURN_IF_ERROR(CheckIsStartupProgram(startup));
  Model model;
  model.map.model_fingerprint = ModelFingerprint(main, startup);

  ASSIGN_OR_RETURN(const Division step, DivideStep(main, loss_reduction, model));
  DeclareGradientsLikeParameters(model.map.variables, main);
  model.update = TakePserverShare(step, main);
  model.trainer = std::move(main);
  ASSIGN_OR_RETURN(const Division start, DivideStartup(startup, model));
  model.update_startup = TakePserverShare(start, startup);
  model.trainer_startup = std::move(startup);
  RETURN_IF_ERROR(SettlePserverStartup(model));
  RETURN_IF_ERROR(CheckStateStaysOnPservers(model));

  RETURN_IF_ERROR(CheckSparseGradientUses(model));
  RETURN_IF_ERROR(FindRemoteTables(model));
  model.map.learning_rates = LearningRates(model.update);
  for (std::string& warning : Warnings(model)) model.map.warnings.push_back(std::move(warning));
  return model;
}

}  // namespace blockmap
