#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "plan/op_traits.h"
#include "transpiler/passes/passes.h"

namespace blockmap {
namespace {

class Exposer {
 public:
  Exposer(const BlockMap& map, const NameMaker& names, Program& update)
      : names_(names), update_(update), ops_(update.top().ops), flow_(update) {
    follows_parameter_.assign(flow_.var_count(), false);
    for (const Variable& variable : map.variables) {
      follows_parameter_[flow_.Find(variable.name)] = true;
      if (!variable.frozen()) follows_parameter_[flow_.Find(variable.gradient)] = true;
    }
  }

  void Run() {
    std::vector<bool> is_total(ops_.size(), false);
    for (int op = 0; op < flow_.op_count(); ++op) {
      is_total[op] = IsPlainTotal(op);
      const auto follows = [&](Dataflow::Read read) { return follows_parameter_[read.var]; };
      if (!is_total[op] && std::ranges::any_of(flow_.reads(op), follows)) {
        for (const int var : flow_.writes(op)) follows_parameter_[var] = true;
      }
    }
    // A global norm adds one total a parameter. As a single total it is one number to exchange,
    // and pservers need no op as long as the list of parameters.
    std::vector<bool> is_merged_sum(ops_.size(), false);
    absl::flat_hash_map<int, std::string> merged_into;
    for (int op = 0; op < flow_.op_count(); ++op) {
      is_merged_sum[op] = AddsOnlyTotals(op, is_total);
      if (!is_merged_sum[op]) continue;
      for (const Dataflow::Read read : flow_.reads(op)) {
        merged_into[read.writer] = ops_[op].Output("Out");
      }
    }
    for (int index = 0; index < flow_.op_count(); ++index) {
      Op& op = ops_[index];
      if (is_total[index]) {
        const auto merged = merged_into.find(index);
        Reduce(op.Input("X"), merged == merged_into.end() ? op.Output("Out") : merged->second,
               op.type == "squared_l2_norm");
      } else if (!is_merged_sum[index]) {
        Restate(index, std::move(op));
      }
    }
    ops_ = std::move(restated_);
    std::ranges::move(new_vars_, std::back_inserter(update_.top().vars));
  }

 private:
  bool FollowsParameter(absl::string_view name) const {
    const int var = flow_.Find(name);
    return var != Dataflow::kNone && follows_parameter_[var] && flow_.declaration(var)->is_tensor();
  }

  bool CanBeATotal(absl::string_view name) const {
    const int var = flow_.Find(name);
    return flow_.scalar(var) && !flow_.persistable(var) && flow_.writers(var).size() == 1 &&
           !follows_parameter_[var];
  }

  bool IsPlainTotal(int index) const {
    const Op& op = ops_[index];
    return IsOneOf(op.type, {"reduce_sum", "squared_l2_norm"}) && flow_.reads(index).size() == 1 &&
           flow_.writes(index).size() == 1 && op.SubBlocks().empty() &&
           FollowsParameter(op.Input("X")) && CanBeATotal(op.Output("Out"));
  }

  bool AddsOnlyTotals(int index, const std::vector<bool>& is_total) const {
    const Op& op = ops_[index];
    if (op.type != "sum" || op.Inputs("X").empty() || !op.SubBlocks().empty()) return false;
    const auto is_only_added_here = [&](Dataflow::Read read) {
      return read.writer != Dataflow::kNone && is_total[read.writer] &&
             flow_.readers(read.var).size() == 1;
    };
    return flow_.reads(index).size() == op.Inputs("X").size() && flow_.writes(index).size() == 1 &&
           std::ranges::all_of(flow_.reads(index), is_only_added_here) &&
           CanBeATotal(op.Output("Out"));
  }

  void Reduce(const std::string& tensor, const std::string& total, bool squared) {
    restated_.push_back({.type = kReduceOp,
                         .inputs = {{"X", {tensor}}},
                         .outputs = {{"Out", {total}}},
                         .attrs = {squared ? squared_ : plain_}});
  }

  // Feeds `op` the squared norm of `tensor`, which has the type of `like`, through a new slot.
  void GiveNorm(int index, const char* slot, const std::string& tensor, const std::string& like,
                Op& op) {
    const std::string total = names_.Derived(like, absl::StrCat(slot, index));
    const bool is_double = flow_.Declaration(like)->dtype() == proto::VarType::FP64;
    new_vars_.push_back(
        TensorVar(total, is_double ? proto::VarType::FP64 : proto::VarType::FP32, Shape{1}));
    Reduce(tensor, total, true);
    op.SetInputs(slot, {total});
  }

  void Restate(int index, Op op) {
    const std::string value = op.Input("Param");
    const std::string gradient = op.Input("Grad");
    const bool one_parameter = op.Inputs("Param").size() == 1 && op.SubBlocks().empty() &&
                               FollowsParameter(value) && FollowsParameter(gradient);
    if (op.type == "clip_by_norm" && op.SubBlocks().empty() && FollowsParameter(op.Input("X"))) {
      const std::string tensor = op.Input("X");
      GiveNorm(index, "SquaredNorm", tensor, tensor, op);
    } else if (op.type == "lars_momentum" && one_parameter) {
      GiveNorm(index, "ParamSquaredNorm", value, value, op);
      GiveNorm(index, "GradSquaredNorm", gradient, gradient, op);
    } else if (op.type == "lamb" && one_parameter) {
      op = SplitLamb(index, std::move(op), value);
    }
    restated_.push_back(std::move(op));
  }

  // Emits the first half and the norms, and returns the second half.
  Op SplitLamb(int index, Op lamb, const std::string& value) {
    const std::string direction =
        names_.Derived(lamb.Input("Param"), absl::StrCat("direction", index));
    new_vars_.push_back(flow_.Declaration(value)->WithName(direction).WithPersistable(false));
    Op apply{.type = kLambApplyOp, .inputs = {{"Grad", {direction}}}};
    const auto move_slots = [](std::vector<Slot>& from, std::vector<Slot>& to,
                               std::initializer_list<absl::string_view> slots) {
      const auto moves = [&](const Slot& slot) { return IsOneOf(slot.name, slots); };
      std::ranges::copy_if(from, std::back_inserter(to), moves);
      std::erase_if(from, moves);
    };
    move_slots(lamb.inputs, apply.inputs, {"Param", "LearningRate"});
    move_slots(lamb.outputs, apply.outputs, {"ParamOut"});
    if (const std::string& skips = lamb.Input("SkipUpdate"); !skips.empty()) {
      apply.SetInputs("SkipUpdate", {skips});
    }
    // Since Paddle has had `always_adapt`, a parameter without decay has a trust ratio of 1.
    const bool adapts = lamb.GetBool("always_adapt", true) || lamb.GetFloat("weight_decay") > 0;
    lamb.type = kLambDirectionOp;
    lamb.SetInputs("X", {value});
    lamb.SetOutputs("Direction", {direction});
    restated_.push_back(std::move(lamb));
    if (adapts) {
      GiveNorm(index, "ParamSquaredNorm", value, value, apply);
      GiveNorm(index, "GradSquaredNorm", direction, value, apply);
    }
    return apply;
  }

  const NameMaker& names_;
  Program& update_;
  std::vector<Op>& ops_;
  const Dataflow flow_;
  const Attr squared_ = BoolAttr("squared", true);
  const Attr plain_ = BoolAttr("squared", false);
  std::vector<bool> follows_parameter_;
  std::vector<Op> restated_;
  std::vector<Var> new_vars_;
};

}  // namespace

void ExposeReductions(const BlockMap& map, const NameMaker& names, Program& update) {
  const auto reduces = [](const Op& op) { return ActionOf(op) == OpAction::kReduces; };
  if (std::ranges::any_of(update.top().ops, reduces)) Exposer(map, names, update).Run();
}

}  // namespace blockmap
