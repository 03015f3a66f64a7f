#include "absl/strings/str_cat.h"
#include "plan/op_traits.h"
#include "plan/program/dataflow.h"
#include "transpiler/simplify/simplify.h"

namespace blockmap {
namespace {

class ConditionFlattener {
 public:
  ConditionFlattener(const NameMaker& names, Program& main)
      : names_(names), main_(main), flow_(main) {}

  void Run() && {
    std::vector<bool> keep(flow_.op_count(), true);
    for (int index = 0; index < flow_.op_count(); ++index) {
      keep[index] = !CanFlatten(index);
      if (!keep[index]) Flatten(index);
    }
    // The new ops stand ahead of the op that they replace.
    std::vector<bool> keep_after_insertion;
    auto inserted = insertions_.begin();
    for (size_t index = 0; index < keep.size(); ++index) {
      for (; inserted != insertions_.end() && inserted->first == index; ++inserted) {
        keep_after_insertion.push_back(true);
      }
      keep_after_insertion.push_back(keep[index]);
    }
    InsertOps(std::move(insertions_), main_);
    KeepOps(keep_after_insertion, main_);
    std::ranges::move(new_vars_, std::back_inserter(main_.top().vars));
  }

 private:
  bool CanFlatten(int index) const {
    const Op& op = main_.top().ops[index];
    if (op.type != "conditional_block" || op.SubBlocks().size() != 1 ||
        !op.GetBool("is_scalar_condition") || !flow_.scalar(flow_.Find(op.Input("Cond")))) {
      return false;
    }
    const OpBlock& block = main_.blocks[op.SubBlocks()[0]];
    const auto is_flat = [](const Op& inner) { return inner.SubBlocks().empty(); };
    const auto is_its_own = [&](const Var& var) { return flow_.Find(var.name) == Dataflow::kNone; };
    return std::ranges::any_of(block.ops, IsOptimizer) && std::ranges::all_of(block.ops, is_flat) &&
           std::ranges::all_of(block.vars, is_its_own);
  }

  // Appends an op whose result is a new temporary like `like`, and returns that one's name.
  std::string Compute(Op op, const Var& like) {
    std::string name = names_.Derived(like.name, absl::StrCat("if", new_vars_.size()));
    new_vars_.push_back(like.WithName(name).WithPersistable(false));
    op.SetOutputs("Out", {name});
    insertions_.emplace_back(position_, std::move(op));
    return name;
  }

  // One of the two products is zero, so their sum is exactly the other.
  void Select(const std::string& condition, const Var& var, const std::string& before) {
    const Var number = TensorVar(var.name, var.dtype(), Shape{1});
    const std::string yes = Compute({.type = "cast",
                                     .inputs = {{"X", {condition}}},
                                     .attrs = {IntAttr("out_dtype", var.dtype())}},
                                    number);
    const std::string no = Compute({.type = "scale",
                                    .inputs = {{"X", {yes}}},
                                    .attrs = {FloatAttr("scale", -1), FloatAttr("bias", 1)}},
                                   number);
    const auto times = [&](const std::string& value, const std::string& factor) {
      return Compute({.type = "elementwise_mul", .inputs = {{"X", {value}}, {"Y", {factor}}}}, var);
    };
    const std::string if_so = times(var.name, yes);
    const std::string if_not = times(before, no);
    insertions_.emplace_back(position_, Op{.type = "elementwise_add",
                                           .inputs = {{"X", {if_so}}, {"Y", {if_not}}},
                                           .outputs = {{"Out", {var.name}}}});
  }

  void Flatten(int index) {
    position_ = index;
    const Op& op = main_.top().ops[index];
    std::vector<std::pair<const Var*, std::string>> saved;
    for (const int var : flow_.writes(index)) {
      const Var* changed = flow_.declaration(var);
      if (!flow_.persistable(var) || !changed->is_tensor()) continue;
      saved.emplace_back(changed,
                         Compute({.type = "assign", .inputs = {{"X", {changed->name}}}}, *changed));
    }
    const OpBlock& block = main_.blocks[op.SubBlocks()[0]];
    new_vars_.insert(new_vars_.end(), block.vars.begin(), block.vars.end());
    for (Op inner : block.ops) {
      // Paddle leaves the backward role on the op that averages the merged gradient.
      std::erase_if(inner.attrs, [](const Attr& attr) { return attr->name() == "op_role"; });
      insertions_.emplace_back(position_, std::move(inner));
    }
    for (const auto& [var, before] : saved) Select(op.Input("Cond"), *var, before);
  }

  const NameMaker& names_;
  Program& main_;
  const Dataflow flow_;
  size_t position_ = 0;
  std::vector<std::pair<size_t, Op>> insertions_;
  std::vector<Var> new_vars_;
};

}  // namespace

void FlattenConditionalUpdates(const NameMaker& names, Program& main) {
  const auto optimizes = [](const OpBlock& block) {
    return std::ranges::any_of(block.ops, IsOptimizer);
  };
  if (std::any_of(main.blocks.begin() + 1, main.blocks.end(), optimizes))
    ConditionFlattener(names, main).Run();
}

}  // namespace blockmap
