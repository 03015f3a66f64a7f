#include "absl/container/flat_hash_set.h"
#include "transpiler/passes/passes.h"

namespace blockmap {
namespace {

Persistable Describe(const Var& var, PersistableClass kind) {
  Persistable persistable{.name = var.name, .kind = kind};
  if (var.is_tensor()) {
    persistable.shape.assign(var.shape().begin(), var.shape().end());
    persistable.dtype = DataTypeName(var.dtype());
  }
  return persistable;
}

struct Holders {
  int first = -1;
  std::vector<int> others;  // Listed only in a map with replicas.
};

// For each persistable of the update that is not cut, the pservers that declare it.
std::vector<Holders> FindHolders(const Dataflow& update, const std::vector<PserverShare>& shares,
                                 bool has_replicas) {
  std::vector<Holders> holders(update.var_count());
  for (int j = 0; j < std::ssize(shares); ++j) {
    for (const int var : shares[j].uncut_vars) {
      if (holders[var].first < 0) {
        holders[var].first = j;
      } else if (has_replicas && update.persistable(var)) {
        holders[var].others.push_back(j);
      }
    }
  }
  return holders;
}

}  // namespace

std::vector<Persistable> ClassifyPersistables(const Model& model, const Slicing& slicing,
                                              const std::vector<PserverShare>& shares) {
  std::vector<Persistable> persistables;
  const Dataflow& update = slicing.update.flow;
  const Dataflow& startup = slicing.startup.flow;
  std::vector<Holders> holders = FindHolders(update, shares, model.map.replicas > 1);
  persistables.reserve(update.var_count());
  for (int var = 0; var < update.var_count(); ++var) {
    if (!update.persistable(var)) continue;
    Persistable persistable = Describe(*update.declaration(var), PersistableClass::kReplicated);
    const int parameter = slicing.update.var_parameter[var];
    const Variable* variable =
        parameter == SlicedProgram::kReplicated ? nullptr : &model.map.variables[parameter];
    if (variable != nullptr && variable->name == persistable.name) {
      persistable.kind =
          variable->frozen() ? PersistableClass::kFrozen : PersistableClass::kParameter;
    } else if (variable != nullptr && (slicing.update.var_is_cut[var] || !update.scalar(var))) {
      persistable.kind = PersistableClass::kState;
      persistable.parameter = variable->name;
    } else {
      persistable.pserver = holders[var].first;
      persistable.replicas = std::move(holders[var].others);
    }
    persistable.initializers =
        static_cast<int>(startup.writers(startup.Find(persistable.name)).size());
    persistable.updates = static_cast<int>(update.writers(var).size());
    persistables.push_back(std::move(persistable));
  }

  absl::flat_hash_set<absl::string_view> own;
  std::vector<const Var*> declarations;
  for (const Program* program : {&model.trainer, &model.trainer_startup}) {
    for (const Var& var : program->top().vars) {
      if (var.persistable() && !update.persistable(update.Find(var.name)) &&
          own.insert(var.name).second) {
        declarations.push_back(&var);
      }
    }
  }
  for (const OpBlock& block : model.trainer.blocks) {
    for (const Op& op : block.ops) {
      ForEachArg(op.outputs, [&](const std::string& name) { own.erase(name); });
    }
  }
  for (const Var* var : declarations) {
    const bool never_written = own.contains(var->name) && var->is_tensor();
    persistables.push_back(
        Describe(*var, never_written ? PersistableClass::kFrozen : PersistableClass::kTrainer));
  }
  return persistables;
}

}  // namespace blockmap
