#include "transpiler/analysis/tables.h"

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/op_traits.h"

namespace blockmap {
namespace {

class RemoteCheck {
 public:
  explicit RemoteCheck(const Model& model)
      : model_(model), ops_(model.trainer.top().ops), flow_(model.trainer), is_late_(ops_.size()) {
    std::vector<bool> is_served(flow_.var_count(), false);
    for (const Variable& variable : model.map.variables)
      is_served[flow_.Find(variable.name)] = true;
    // An op is late if it cannot run before every op that reads a parameter.
    std::vector<bool> used_late(flow_.var_count(), false);
    for (int op = 0; op < flow_.op_count(); ++op) {
      for (const Dataflow::Read read : flow_.reads(op)) {
        if (is_served[read.var] || (read.writer != Dataflow::kNone && is_late_[read.writer])) {
          is_late_[op] = true;
        }
      }
      for (const int var : flow_.writes(op)) is_late_[op] = is_late_[op] || used_late[var];
      if (!is_late_[op]) continue;
      for (const Dataflow::Read read : flow_.reads(op)) used_late[read.var] = true;
      for (const int var : flow_.writes(op)) used_late[var] = true;
    }
    for (const OpBlock& block : model.trainer_startup.blocks) {
      for (const Op& op : block.ops) {
        ForEachArg(op.inputs, [&](const std::string& name) { read_at_startup_.insert(name); });
      }
    }
  }

  // Empty if the table can be pulled by rows.
  std::string WhyPulledWhole(const Variable& table) const {
    if (table.shape.size() != 2) return "it is not a matrix";
    if (table.element_bytes() == 2 && !table.frozen()) return "it has 16-bit numbers";
    if (read_at_startup_.contains(table.name)) return "the startup program reads it";
    absl::flat_hash_set<absl::string_view> looked_up;
    for (const int index : flow_.readers(flow_.Find(table.name))) {
      const Op& op = ops_[index];
      const std::string& ids = op.Input("Ids");
      if (!op.SubBlocks().empty()) {
        return absl::StrCat("it is used inside op ", Quote(op.type),
                            ", where ids depend on loop state or a condition");
      }
      if (static_cast<size_t>(index) >= model_.ops_before_update) {
        return absl::StrCat("op ", Quote(op.type), " reads it after the update");
      }
      if (IsLookup(op)) looked_up.insert(ids);
      if (!(IsLookup(op) || IsLookupGradient(op)) || op.Input("W") != table.name ||
          !looked_up.contains(ids) || flow_.Declaration(ids) == nullptr || ids == table.name) {
        return absl::StrCat("op ", Quote(op.type), " reads all of it");
      }
      const int ids_writer = flow_.WriterOf(ids, index);
      if (ids_writer != flow_.LastWriter(flow_.Find(ids))) {
        return absl::StrCat("its ids ", Quote(ids), " change during the step");
      }
      if (ids_writer != Dataflow::kNone && is_late_[ids_writer]) {
        return absl::StrCat("its ids ", Quote(ids), " depend on parameters");
      }
    }
    if (looked_up.empty()) return "nothing looks it up";
    return table.frozen() ? "" : WhyGradientIsNotCompact(table);
  }

 private:
  // The compact table's gradient may only be made by lookups' gradients and sums of those.
  std::string WhyGradientIsNotCompact(const Variable& table) const {
    std::vector<int> pieces = {flow_.Find(table.gradient)};
    absl::flat_hash_set<int> seen(pieces.begin(), pieces.end());
    absl::flat_hash_set<int> sums;
    for (size_t next = 0; next < pieces.size(); ++next) {
      for (const int index : flow_.writers(pieces[next])) {
        const Op& op = ops_[index];
        if (IsLookupGradient(op) && op.Input("W") == table.name) continue;
        if (op.type != "sum") return absl::StrCat("op ", Quote(op.type), " writes its gradient");
        sums.insert(index);
        for (const Dataflow::Read read : flow_.reads(index)) {
          if (seen.insert(read.var).second) pieces.push_back(read.var);
        }
      }
    }
    for (const int piece : pieces) {
      for (const int index : flow_.readers(piece)) {
        if (!sums.contains(index)) {
          return absl::StrCat("op ", Quote(ops_[index].type), " reads its gradient on the trainer");
        }
      }
    }
    return "";
  }

  const Model& model_;
  const std::vector<Op>& ops_;
  const Dataflow flow_;
  std::vector<bool> is_late_;
  absl::flat_hash_set<absl::string_view> read_at_startup_;
};

}  // namespace

std::vector<std::string> DistributedTables(const Program& program) {
  std::vector<std::string> tables;
  absl::flat_hash_set<absl::string_view> seen;
  for (const OpBlock& block : program.blocks) {
    for (const Op& op : block.ops) {
      if (IsLookup(op) && op.GetBool("is_distributed") && seen.insert(op.Input("W")).second) {
        tables.push_back(op.Input("W"));
      }
    }
  }
  return tables;
}

absl::Status FindRemoteTables(Model& model) {
  const std::vector<std::string> names = DistributedTables(model.trainer);
  const absl::flat_hash_set<std::string> distributed(names.begin(), names.end());
  // PIR gives these a dense gradient, so only the lookups tell that the user wants rows to travel.
  absl::flat_hash_set<absl::string_view> sparse;
  for (const Op& op : model.trainer.top().ops) {
    if (op.pir_op >= 0 && IsLookup(op) && op.GetBool("is_sparse")) sparse.insert(op.Input("W"));
  }
  std::optional<RemoteCheck> check;
  for (Variable& table : model.map.variables) {
    const bool is_distributed = distributed.contains(table.name);
    if (!table.push_rows && !is_distributed && !sparse.contains(table.name)) continue;
    if (!check) check.emplace(model);
    table.pulled_whole_reason = check->WhyPulledWhole(table);
    table.pull_rows = table.pulled_whole_reason.empty();
    table.push_rows = (table.push_rows || table.pull_rows) && !table.frozen();
    if (is_distributed && !table.pull_rows) {
      return BadInput("table ", Quote(table.name),
                      " is distributed or hashed, but trainers would have to ",
                      "hold all of it because ", table.pulled_whole_reason,
                      "; look it up only with ids that come from the feed, or set "
                      "is_distributed=False");
    }
  }
  return absl::OkStatus();
}

std::vector<int> MarkPrerequisites(const Dataflow& flow, int op, std::vector<bool>& marked) {
  std::vector<int> found;
  const auto need = [&](int earlier) {
    if (earlier != Dataflow::kNone && !marked[earlier]) {
      marked[earlier] = true;
      found.push_back(earlier);
    }
  };
  need(op);
  // NOLINTNEXTLINE(modernize-loop-convert): `need` appends to `found`.
  for (size_t next = 0; next < found.size(); ++next) {
    const int later = found[next];
    for (const Dataflow::Read read : flow.reads(later)) need(read.writer);
    for (const int var : flow.writes(later)) {
      for (const std::span<const int> users : {flow.readers(var), flow.writers(var)}) {
        std::for_each(users.begin(), std::ranges::lower_bound(users, later), need);
      }
    }
  }
  return found;
}

absl::Status CheckSparseGradientUses(const Model& model) {
  absl::flat_hash_set<absl::string_view> sparse;
  for (const Var& var : model.update.top().vars) {
    if (var.is_sparse()) sparse.insert(var.name);
  }
  absl::flat_hash_set<absl::string_view> unmerged;
  for (const Variable& variable : model.map.variables) {
    if (sparse.contains(variable.gradient)) unmerged.insert(variable.gradient);
  }
  if (unmerged.empty()) return absl::OkStatus();
  for (const Op& op : model.update.top().ops) {
    absl::string_view gradient;
    ForEachArg(op.inputs, [&](const std::string& name) {
      if (unmerged.contains(name)) gradient = name;
    });
    ForEachArg(op.outputs, [&](const std::string& name) { unmerged.erase(name); });
    if (gradient.empty() || IsOptimizer(op) || !op.SubBlocks().empty() ||
        IsOneOf(op.type, {"merge_selected_rows", "clip", "clip_by_norm"})) {
      continue;
    }
    const bool linear = IsOneOf(op.type, {"sum", "elementwise_mul", "cast", "assign"}) ||
                        (op.type == "scale" && op.GetFloat("bias") == 0);
    if (!linear) {
      return BadInput("op ", Quote(op.type), " reads the sparse gradient ", Quote(gradient),
                      " with a row for each occurrence of an id, and pservers get each id once; "
                      "put merge_selected_rows ahead of it, or set is_sparse=False");
    }
    if (sparse.contains(op.Output("Out"))) unmerged.insert(op.Output("Out"));
  }
  return absl::OkStatus();
}

}  // namespace blockmap
