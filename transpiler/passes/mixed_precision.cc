// Pservers know nothing of mixed precision. They get float32 gradients that are no longer scaled,
// and serve float32 weights; trainers convert both.
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/op_traits.h"
#include "transpiler/passes/passes.h"

namespace blockmap {
namespace {

using proto::VarType;
using NameMap = absl::flat_hash_map<std::string, std::string>;

bool HasSixteenBits(int64_t dtype) { return dtype == VarType::FP16 || dtype == VarType::BF16; }

Var Widened(const Var& var) {
  return TensorVar(var.name, VarType::FP32, var.shape(), var.kind())
      .WithPersistable(var.persistable());
}

void WidenOp(const NameMap& renamed, Op& op) {
  for (std::vector<Slot>* slots : {&op.inputs, &op.outputs}) {
    std::erase_if(*slots, [](const Slot& slot) { return slot.name.starts_with("MasterParam"); });
    ForEachArg(*slots, [&](std::string& name) {
      if (const auto found = renamed.find(name); found != renamed.end()) name = found->second;
    });
  }
  for (const char* name : {"dtype", "in_dtype", "out_dtype"}) {
    if (HasSixteenBits(op.GetInt(name))) op.SetAttr(IntAttr(name, VarType::FP32));
  }
}

// Renames, and has all that the program computes on the way be float32.
void Widen(const NameMap& renamed, Program& program) {
  for (OpBlock& block : program.blocks) {
    for (Op& op : block.ops) WidenOp(renamed, op);
    std::erase_if(block.vars,
                  [&](const Var& var) { return var.persistable() && renamed.contains(var.name); });
    for (Var& var : block.vars) {
      if (const auto found = renamed.find(var.name); found != renamed.end()) {
        var.name = found->second;
      }
      if (!var.persistable() && var.is_tensor() && HasSixteenBits(var.dtype())) var = Widened(var);
    }
  }
}

NameMap MasterOfEach(const Program& update) {
  NameMap masters;
  for (const OpBlock& block : update.blocks) {
    for (const Op& op : block.ops) {
      const std::string& master = op.Input("MasterParam");
      if (IsOptimizer(op) && !master.empty()) masters[op.Input("Param")] = master;
    }
  }
  return masters;
}

// A master starts as a copy of its parameter, whose initializer will now write it.
void DropCopying(const NameMap& masters, Program& startup) {
  absl::flat_hash_set<absl::string_view> names;
  for (const auto& each : masters) names.insert(each.second);
  std::vector<bool> keep;
  for (const Op& op : startup.top().ops) keep.push_back(!names.contains(op.Output("Out")));
  KeepOps(keep, startup);
}

}  // namespace

absl::Status ServeMasterWeights(const NameMaker& names, Model& model) {
  NameMap renamed = MasterOfEach(model.update);
  if (renamed.empty()) return absl::OkStatus();
  DropCopying(renamed, model.update_startup);
  absl::flat_hash_map<std::string, Var> declared;
  for (const Var& var : model.update.top().vars) declared.emplace(var.name, var);

  Op widen = {.type = kWidenOp, .inputs = {{"X"}}, .outputs = {{"Out"}}};
  Op round = {.type = kRoundOp, .inputs = {{"X"}}, .outputs = {{"Out"}}};
  for (Variable& variable : model.map.variables) {
    if (!renamed.contains(variable.name)) continue;
    const Var& master = declared.at(renamed.at(variable.name));
    const Var& gradient = declared.at(variable.gradient);
    if (variable.push_rows) {
      return BadInput("the table ", Quote(variable.name), " is ", variable.dtype,
                      ", and rows travel as float32; keep its layer out of mixed precision");
    }
    if (master.dtype() != VarType::FP32 || !std::ranges::equal(master.shape(), variable.shape)) {
      return BadInput(Quote(master.name), " is no float32 copy of ", Quote(variable.name),
                      "; save the program again from Paddle");
    }
    for (Program* program : {&model.trainer, &model.trainer_startup}) {
      program->top().vars.push_back(master);
    }
    round.inputs[0].args.push_back(master.name);
    round.outputs[0].args.push_back(variable.name);
    variable.name = master.name;
    variable.dtype = DataTypeName(master.dtype());
    if (!HasSixteenBits(gradient.dtype())) continue;
    variable.gradient = renamed[gradient.name] = names.Derived(gradient.name, "float32");
    model.trainer.top().vars.push_back(Widened(gradient).WithName(variable.gradient));
    widen.inputs[0].args.push_back(gradient.name);
    widen.outputs[0].args.push_back(variable.gradient);
  }
  Widen(renamed, model.update);
  Widen(renamed, model.update_startup);
  // Paddle 2 leaves a parameter float32 in the startup program, and has `amp_init` convert it.
  for (Var& var : model.trainer_startup.top().vars) {
    if (var.persistable() && renamed.contains(var.name)) var = declared.at(var.name);
  }

  // The pulls will stand just ahead of the rounding.
  InsertOps({{0, round}}, model.trainer_startup);
  InsertOps({{model.ops_before_update, std::move(round)}}, model.trainer);
  if (!widen.inputs[0].args.empty()) {
    InsertOps({{model.ops_before_update++, std::move(widen)}}, model.trainer);
  }
  return absl::OkStatus();
}

absl::Status CheckAllGradientsAreScaled(const Op& unscale, const Model& model) {
  absl::flat_hash_set<absl::string_view> scaled(unscale.Inputs("X").begin(),
                                                unscale.Inputs("X").end());
  // With `master_grad`, Paddle checks a float32 copy.
  for (const Op& op : model.update.top().ops) {
    if (op.type == "cast" && scaled.contains(op.Output("Out"))) scaled.insert(op.Input("X"));
  }
  for (const Variable& variable : model.map.variables) {
    if (variable.frozen() || scaled.contains(variable.gradient)) continue;
    return BadInput("the loss is scaled, but no op unscales ", Quote(variable.gradient),
                    " as the backward pass leaves it; train all parameters with the one optimizer "
                    "that mixed precision decorates, or use bfloat16 without loss scaling");
  }
  return absl::OkStatus();
}

void InsertUnscaling(Op unscale, Model& model) {
  std::vector<std::string> gradients;
  for (const Variable& variable : model.map.variables) {
    if (!variable.frozen()) gradients.push_back(variable.gradient);
  }
  unscale.SetInputs("X", gradients);
  unscale.SetOutputs("Out", std::move(gradients));
  unscale.SetAttr(BoolAttr("is_shared", model.map.mode == Mode::kSync));
  InsertOps({{model.ops_before_update++, std::move(unscale)}}, model.trainer);
}

}  // namespace blockmap
