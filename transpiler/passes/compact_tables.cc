#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "plan/op_traits.h"
#include "transpiler/analysis/tables.h"
#include "transpiler/passes/passes.h"
#include "transpiler/passes/transfer_op.h"

namespace blockmap {
namespace {

template <typename T>
int64_t IndexAppendingIfNew(std::vector<T>& values, const T& value) {
  const auto found = std::ranges::find(values, value);
  if (found != values.end()) return found - values.begin();
  values.push_back(value);
  return std::ssize(values) - 1;
}

class Compactor {
 public:
  Compactor(const NameMaker& names, Program& trainer)
      : names_(names),
        trainer_(trainer),
        ops_(trainer.top().ops),
        flow_(trainer),
        hoisted_(ops_.size(), false) {}

  void Compact(const Variable& table) {
    const int table_var = flow_.Find(table.name);
    const std::string rows = names_.Derived(table.name, kCompactTable);
    const std::string row_ids = names_.Derived(table.name, kCompactTableIds);
    const Shape compact_shape = {-1, table.row_elements()};
    const auto local_name = [&](int64_t index) {
      return names_.Derived(table.name, absl::StrCat("ids", index));
    };

    std::vector<std::string> ids;
    std::vector<int64_t> pinned_rows;
    std::vector<int> gradients;
    for (const int index : flow_.readers(table_var)) {
      Op& op = ops_[index];
      op.SetInputs("W", {rows});
      op.SetInputs("Ids", {local_name(IndexAppendingIfNew(ids, op.Input("Ids")))});
      if (const int64_t padding = op.GetInt("padding_idx", -1);
          padding >= 0 && (table.hashing || padding < table.shape[0])) {
        op.SetAttr(LongAttr("padding_idx", IndexAppendingIfNew(pinned_rows, padding)));
      } else if (padding >= 0) {
        op.SetAttr(LongAttr("padding_idx", -1));
      }
      // The compact table is an ordinary local one, also for Paddle's own executor.
      for (const char* flag : {"is_distributed", "remote_prefetch"}) {
        if (op.GetBool(flag)) op.SetAttr(BoolAttr(flag, false));
      }
      if (IsLookupGradient(op))
        std::ranges::copy(flow_.writes(index), std::back_inserter(gradients));
    }
    Reshape(std::move(gradients), table.shape, compact_shape);

    std::vector<std::string> local_ids;
    for (const std::string& name : ids) {
      MarkPrerequisites(flow_, flow_.LastWriter(flow_.Find(name)), hoisted_);
      local_ids.push_back(local_name(std::ssize(local_ids)));
      Var local = flow_.Declaration(name)->WithName(local_ids.back()).WithPersistable(false);
      proto::VarDesc desc = *local.desc;
      desc.clear_need_check_feed();
      new_vars_.push_back({local.name, Encoded(std::move(desc))});
    }
    new_vars_.push_back(TensorVar(rows, flow_.declaration(table_var)->dtype(), compact_shape));
    new_vars_.push_back(TensorVar(row_ids, proto::VarType::INT64, Shape{-1}));
    Op& pull = pulls_.emplace_back(TransferOp(kPullRowsOp, table));
    pull.inputs = {{"Ids", ids}};
    pull.outputs = {{"Rows", {rows}}, {"RowIds", {row_ids}}, {"LocalIds", local_ids}};
    pull.attrs.push_back(LongsAttr("pinned_rows", pinned_rows));
  }

  // All ids are computed first, so that every table's rows can be on their way at once.
  void Finish() && {
    std::vector<Op> ordered;
    for (const bool first : {true, false}) {
      for (size_t index = 0; index < ops_.size(); ++index) {
        if (hoisted_[index] == first) ordered.push_back(std::move(ops_[index]));
      }
      if (first) std::ranges::move(pulls_, std::back_inserter(ordered));
    }
    ops_ = std::move(ordered);
    std::ranges::move(new_vars_, std::back_inserter(trainer_.top().vars));
  }

 private:
  // Redeclares the table's gradients, and whatever of the same shape is computed from them.
  void Reshape(std::vector<int> pending, const Shape& from, const Shape& to) {
    while (!pending.empty()) {
      const int var = pending.back();
      pending.pop_back();
      const Var* declared = flow_.declaration(var);
      if (declared == nullptr || !std::ranges::equal(declared->shape(), from)) continue;
      trainer_.top().vars[var].desc = declared->WithShape(to).desc;
      for (const int reader : flow_.readers(var)) {
        if (ops_[reader].type == kUnscaleOp) continue;  // It writes every gradient.
        std::ranges::copy(flow_.writes(reader), std::back_inserter(pending));
      }
    }
  }

  const NameMaker& names_;
  Program& trainer_;
  std::vector<Op>& ops_;
  const Dataflow flow_;
  std::vector<bool> hoisted_;
  std::vector<Op> pulls_;
  std::vector<Var> new_vars_;
};

}  // namespace

void CompactTables(const NameMaker& names, Model& model) {
  absl::flat_hash_set<absl::string_view> tables;
  for (const Variable& variable : model.map.variables) {
    if (variable.pull_rows) tables.insert(variable.name);
  }
  if (tables.empty()) return;
  Compactor compactor(names, model.trainer);
  for (const Variable& variable : model.map.variables) {
    if (variable.pull_rows) compactor.Compact(variable);
  }
  std::move(compactor).Finish();
  for (Program* program : {&model.trainer, &model.trainer_startup}) {
    std::erase_if(program->top().vars, [&](const Var& var) { return tables.contains(var.name); });
  }
}

}  // namespace blockmap
