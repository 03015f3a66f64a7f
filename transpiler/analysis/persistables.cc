#include "transpiler/analysis/persistables.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap {
namespace {

absl::Status CheckReadsHaveValues(const Program& startup) {
  // Few initializers read anything, so this is far smaller than the set of what is written.
  absl::flat_hash_set<absl::string_view> unwritten;
  for (const Op& op : startup.top().ops) {
    ForEachArg(op.inputs, [&](const std::string& name) { unwritten.insert(name); });
  }
  absl::Status status;
  for (const Op& outer : startup.top().ops) {
    if (unwritten.empty()) break;
    ForEachArg(outer.inputs, [&](const std::string& name) {
      if (!unwritten.contains(name)) return;
      status.Update(BadInput("op ", Quote(outer.type), " of the startup program reads ",
                             Quote(name), " before it has a value; give it an initializer"));
    });
    ForEachOpWithin(startup, outer, [&](const Op& op) {
      ForEachArg(op.outputs, [&](const std::string& name) { unwritten.erase(name); });
    });
  }
  return status;
}

}  // namespace

absl::Status CheckInitialised(const Var& wanted, const Program& startup, const Dataflow& flow) {
  const int var = flow.Find(wanted.name);
  const Var* made = flow.declaration(var);
  constexpr absl::string_view kRemedy =
      "; give the startup program that was built with this main program, saved after minimize";
  if (made == nullptr || !made->persistable() || flow.writers(var).empty()) {
    return BadInput("the startup program does not initialise ", Quote(wanted.name), kRemedy);
  }
  const bool both_scalar = flow.scalar(var) && ElementCount(wanted.shape()) == 1;
  // Paddle 2's `amp_init` converts a parameter after the startup program has run.
  const bool is_converted =
      made->dtype() == proto::VarType::FP32 && wanted.desc->is_parameter() &&
      (wanted.dtype() == proto::VarType::FP16 || wanted.dtype() == proto::VarType::BF16);
  if ((made->dtype() != wanted.dtype() && !is_converted) || made->kind() != wanted.kind() ||
      !(both_scalar || std::ranges::equal(made->shape(), wanted.shape()))) {
    return BadInput(Quote(wanted.name), " is ", DataTypeName(wanted.dtype()),
                    ShapeText(wanted.shape()), " in the main program and ",
                    DataTypeName(made->dtype()), ShapeText(made->shape()),
                    " in the startup program", kRemedy);
  }
  for (const int writer : flow.writers(var)) {
    const Op& op = startup.top().ops[writer];
    if (flow.reads(writer).empty() && op.FindAttr("shape") != nullptr &&
        ElementCount(op.GetInts("shape")) != ElementCount(wanted.shape())) {
      return BadInput(Quote(wanted.name), " has the shape ", ShapeText(wanted.shape()),
                      ", and its initializer ", Quote(op.type), " makes ",
                      ShapeText(op.GetInts("shape")), kRemedy);
    }
  }
  return absl::OkStatus();
}

absl::Status SettlePserverStartup(Model& model) {
  absl::flat_hash_map<absl::string_view, const Var*> in_update;
  in_update.reserve(model.update.top().vars.size());
  for (const Var& var : model.update.top().vars) {
    if (var.persistable()) in_update.emplace(var.name, &var);
  }
  for (Var& var : model.update_startup.top().vars) {
    if (!var.persistable()) continue;
    const auto found = in_update.find(var.name);
    if (found == in_update.end()) {
      return BadInput("the startup program initialises what pservers hold together with ",
                      Quote(var.name),
                      ", which only trainers keep; give each an initializer of its own");
    }
    var = var.WithShape(found->second->shape());
  }
  return CheckReadsHaveValues(model.update_startup);
}

absl::flat_hash_set<absl::string_view> PersistablesOnBothSides(const Model& model) {
  absl::flat_hash_set<absl::string_view> on_trainer;
  for (const Program* program : {&model.trainer, &model.trainer_startup}) {
    for (const Var& var : program->top().vars) {
      if (var.persistable()) on_trainer.insert(var.name);
    }
  }
  for (const Variable& variable : model.map.variables) on_trainer.erase(variable.name);
  absl::flat_hash_set<absl::string_view> on_both;
  for (const Var& var : model.update.top().vars) {
    if (on_trainer.contains(var.name)) on_both.insert(var.name);
  }
  return on_both;
}

absl::Status CheckStateStaysOnPservers(const Model& model) {
  const absl::flat_hash_set<absl::string_view> on_both = PersistablesOnBothSides(model);
  if (on_both.empty()) return absl::OkStatus();
  const Dataflow flow(model.update);
  for (int var = 0; var < flow.var_count(); ++var) {
    if (on_both.contains(flow.name(var)) && !flow.scalar(var) && !flow.writers(var).empty()) {
      return BadInput("trainers use ", Quote(flow.name(var)),
                      ", which the update changes; only parameters come back from pservers, so "
                      "give the two uses a variable each");
    }
  }
  return absl::OkStatus();
}

}  // namespace blockmap
