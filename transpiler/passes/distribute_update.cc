#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "plan/op_traits.h"
#include "transpiler/passes/passes.h"

namespace blockmap {
namespace {

constexpr int kReplicated = SlicedProgram::kReplicated;

struct Task {
  int op;
  const Block* block;  // Null for a replicated op.
};

template <typename Values>
void KeepRange(const Block& block, Values& values) {
  if (values.size() < block.offset_elements + block.size_elements) return;
  const auto first = values.begin() + block.offset_elements;
  values = Values(first, first + block.size_elements);
}

// Makes an op that fills a whole variable fill one block of it.
void FillOnly(const Variable& variable, const Block& block, Op& op) {
  if (variable.blocks.size() == 1) return;
  const Shape shape = BlockShape(variable, block);
  if (op.type != "assign_value") return op.SetAttr(LongsAttr("shape", shape));
  for (Attr& attr : op.attrs) {
    if (!absl::EndsWith(attr->name(), "values")) continue;
    proto::AttrDesc values = *attr;
    KeepRange(block, *values.mutable_floats());
    KeepRange(block, *values.mutable_float64s());
    KeepRange(block, *values.mutable_ints());
    KeepRange(block, *values.mutable_longs());
    KeepRange(block, *values.mutable_scalars());
    attr = Attr(std::move(values));
  }
  op.SetAttr(IntsAttr("shape", std::vector<int32_t>(shape.begin(), shape.end())));
}

// Deals out one sliced program.
class Dealer {
 public:
  Dealer(const SlicedProgram& sliced, const BlockMap& map)
      : sliced_(sliced),
        flow_(sliced.flow),
        map_(map),
        tasks_(map.pservers.size()),
        op_given_to_(flow_.op_count(), -1),
        var_given_to_(flow_.var_count(), -1) {
    for (int op = 0; op < flow_.op_count(); ++op) {
      if (sliced.op_parameter[op] == kReplicated) continue;
      for (const Block& block : map.variables[sliced.op_parameter[op]].blocks) {
        ForEachOwner(block, [&](int owner) { tasks_[owner].push_back({op, &block}); });
      }
    }
  }

  // Gives every pserver the replicated ops that no block depends on. Must come before Deal.
  void ShareUnneededOps() {
    // A pserver past the last, which has every block, shows what is needed.
    pserver_ = static_cast<int>(tasks_.size());
    program_ = EmptyProgramLike(sliced_.program);
    std::vector<Task> needed;
    for (int op = 0; op < flow_.op_count(); ++op) {
      if (sliced_.op_parameter[op] != kReplicated) needed.push_back({op, nullptr});
    }
    AddDependencies(needed);
    for (int op = 0; op < flow_.op_count(); ++op) {
      if (sliced_.op_parameter[op] == kReplicated && op_given_to_[op] == -1) shared_.push_back(op);
    }
  }

  // Pserver 0 must come last. `wanted` are variables to provide even if no op there reads them.
  Program Deal(int pserver, std::span<const Var> wanted) {
    pserver_ = pserver;
    program_ = EmptyProgramLike(sliced_.program);
    uncut_vars_.clear();
    std::vector<Task> tasks = std::move(tasks_[pserver]);
    for (const Var& var : wanted) {
      const int same = var.persistable() ? flow_.Find(var.name) : Dataflow::kNone;
      if (flow_.persistable(same)) Provide(same, tasks);
    }
    for (const int op : shared_) Give(op, tasks);
    for (int op = 0; pserver == 0 && op < flow_.op_count(); ++op) {
      if (op_given_to_[op] == -1) Give(op, tasks);
    }
    AddDependencies(tasks);
    std::ranges::stable_sort(tasks, {}, &Task::op);
    program_.top().ops.reserve(tasks.size());
    declared_blocks_.clear();
    origins_.clear();
    for (const Task& task : tasks) {
      Emit(task);
      origins_.push_back(task.op);
    }
    return std::move(program_);
  }

  // Of the program that was dealt last, as PserverShare defines them.
  const std::vector<int>& origins() const { return origins_; }
  const std::vector<int>& uncut_vars() const { return uncut_vars_; }

 private:
  void Give(int op, std::vector<Task>& tasks) {
    if (sliced_.op_parameter[op] != kReplicated || op_given_to_[op] == pserver_) return;
    op_given_to_[op] = pserver_;
    tasks.push_back({op, nullptr});
  }

  // Declares a variable that is not cut, and brings in the replicated ops that write it.
  void Provide(int var, std::vector<Task>& tasks) {
    if (sliced_.var_is_cut[var] || std::exchange(var_given_to_[var], pserver_) == pserver_) return;
    program_.top().vars.push_back(*flow_.declaration(var));
    uncut_vars_.push_back(var);
    for (const int op : flow_.writers(var)) Give(op, tasks);
  }

  void AddDependencies(std::vector<Task>& tasks) {
    for (size_t next = 0; next < tasks.size(); ++next) {
      const int op = tasks[next].op;
      for (const Dataflow::Read read : flow_.reads(op)) Provide(read.var, tasks);
      for (const int var : flow_.writes(op)) Provide(var, tasks);
    }
  }

  void DeclareIfCut(int var, const Block* block) {
    if (!sliced_.var_is_cut[var]) return;
    const Variable& variable = map_.variables[sliced_.var_parameter[var]];
    // An op that ties parameters together runs for one of them, and all are whole.
    const bool whole = variable.blocks.size() == 1;
    const bool is_new = whole ? std::exchange(var_given_to_[var], pserver_) != pserver_
                              : declared_blocks_.insert({var, block}).second;
    if (!is_new) return;
    const Var& declared = *flow_.declaration(var);
    program_.top().vars.push_back(
        whole ? declared
              : declared.WithShape(BlockShape(variable, *block))
                    .WithName(absl::StrCat(declared.name, BlockSuffix(variable, *block))));
  }

  void Emit(const Task& task) {
    Op op = sliced_.program.top().ops[task.op];
    if (task.block != nullptr) {
      const Variable& variable = map_.variables[sliced_.op_parameter[task.op]];
      for (const Dataflow::Read read : flow_.reads(task.op)) DeclareIfCut(read.var, task.block);
      for (const int var : flow_.writes(task.op)) DeclareIfCut(var, task.block);
      const bool writes_block = std::ranges::any_of(flow_.writes(task.op), [&](int var) {
        return sliced_.var_is_cut[var] && flow_.name(var) == op.Output("Out");
      });
      const OpAction action = writes_block ? ActionOf(op) : OpAction::kUnknown;
      if (action == OpAction::kFill || action == OpAction::kRandomFill) {
        FillOnly(variable, *task.block, op);
      }
      if (action == OpAction::kRandomFill) {
        op.attrs.push_back(StringAttr("blockmap_variable", op.Output("Out")));
        op.attrs.push_back(LongAttr("blockmap_offset", task.block->offset_elements));
      }
      if (const absl::string_view suffix = BlockSuffix(variable, *task.block); !suffix.empty()) {
        const auto rename = [&](std::string& name) {
          if (sliced_.var_is_cut[flow_.Find(name)]) absl::StrAppend(&name, suffix);
        };
        ForEachArg(op.inputs, rename);
        ForEachArg(op.outputs, rename);
      }
    }
    AppendOp(sliced_.program, std::move(op), program_);
  }

  const SlicedProgram& sliced_;
  const Dataflow& flow_;
  const BlockMap& map_;
  std::vector<std::vector<Task>> tasks_;
  std::vector<int> shared_;  // The ops that every pserver gets.
  // The last pserver to get each, which saves clearing a set for every pserver.
  std::vector<int> op_given_to_;
  std::vector<int> var_given_to_;
  absl::flat_hash_set<std::pair<int, const Block*>> declared_blocks_;
  int pserver_ = 0;
  Program program_;
  std::vector<int> origins_;
  std::vector<int> uncut_vars_;
};

}  // namespace

std::vector<PserverShare> DistributeUpdate(const Slicing& slicing, const BlockMap& map) {
  std::vector<PserverShare> shares(map.pservers.size());
  Dealer update(slicing.update, map);
  Dealer startup(slicing.startup, map);
  // Their initializers follow them, like those of every persistable that a pserver declares.
  if (map.replicas > 1) update.ShareUnneededOps();
  for (int j = static_cast<int>(shares.size()) - 1; j >= 0; --j) {
    ProgramPair& programs = shares[j].programs;
    programs.main = update.Deal(j, {});
    shares[j].origins = update.origins();
    shares[j].uncut_vars = update.uncut_vars();
    programs.startup = startup.Deal(j, programs.main.top().vars);
  }
  // A frozen table is served even though no op of the update names it.
  for (const Variable& variable : map.variables) {
    const int var = slicing.update.flow.Find(variable.name);
    if (!variable.frozen() || !slicing.update.flow.readers(var).empty()) continue;
    for (const Block& block : variable.blocks) {
      const Var declared = slicing.update.flow.declaration(var)
                               ->WithShape(BlockShape(variable, block))
                               .WithName(block.name);
      ForEachOwner(block,
                   [&](int owner) { shares[owner].programs.main.top().vars.push_back(declared); });
    }
  }
  return shares;
}

}  // namespace blockmap
