#include "transpiler/analysis/slicing.h"

#include <deque>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "plan/op_traits.h"
#include "plan/plan.h"
#include "transpiler/analysis/persistables.h"

namespace blockmap {
namespace {

constexpr int kReplicated = SlicedProgram::kReplicated;

// Spreads each parameter's claim from its value and its gradient to the ops that touch them, and
// on to those ops' variables. Two claims on one thing tie the parameters together.
class Slicer {
 public:
  Slicer(const Model& model, bool exchanges_totals, Slicing& slicing)
      : variables_(model.map.variables),
        exchanges_totals_(exchanges_totals),
        slicing_(slicing),
        on_both_sides_(PersistablesOnBothSides(model)),
        leader_(variables_.size()) {
    slicing.constraints.resize(variables_.size());
    std::iota(leader_.begin(), leader_.end(), 0);
  }

  void Run() {
    SlicedProgram& update = slicing_.update;
    for (int parameter = 0; parameter < std::ssize(variables_); ++parameter) {
      const Variable& variable = variables_[parameter];
      Claim(update, update.flow.Find(variable.name), parameter, true);
      if (!variable.frozen()) Claim(update, update.flow.Find(variable.gradient), parameter, true);
    }
    // One op may hold the updates of many parameters, so such ops claim only what is left over.
    for (Spread(); !whole_ops_.empty(); Spread()) {
      const auto [side, index] = whole_ops_.front();
      whole_ops_.pop_front();
      const Op& op = side->program.top().ops[index];
      const int parameter = side->op_parameter[index];
      for (const int var : side->flow.writes(index)) Claim(*side, var, parameter, false, &op);
      KeepWhole(parameter, WhyNotByBlocks(*side, op));
    }
    for (int parameter = 0; parameter < std::ssize(variables_); ++parameter) {
      slicing_.constraints[parameter].group = Leader(parameter);
    }
  }

 private:
  // Breadth first, so that an op goes to the parameter nearest to it.
  void Spread() {
    for (; !claimed_.empty(); claimed_.pop_front()) {
      const auto [side, var] = claimed_.front();
      const int parameter = side->var_parameter[var];
      for (const int op : side->flow.writers(var)) ClaimOp(*side, op, parameter);
      for (const int op : side->flow.readers(var)) ClaimOp(*side, op, parameter);
      if (!side->flow.persistable(var)) continue;
      SlicedProgram& other = side == &slicing_.update ? slicing_.startup : slicing_.update;
      const int same = other.flow.Find(side->flow.name(var));
      if (other.flow.persistable(same)) Claim(other, same, parameter, side->var_is_cut[var]);
    }
  }

  int Leader(int parameter) {
    while (leader_[parameter] != parameter) {
      parameter = leader_[parameter] = leader_[leader_[parameter]];
    }
    return parameter;
  }

  void KeepWhole(int parameter, std::string reason) {
    std::string& recorded = slicing_.constraints[parameter].whole_reason;
    if (recorded.empty()) recorded = std::move(reason);
  }

  void Tie(int first, int second, absl::string_view by) {
    for (const auto& [one, other] : {std::pair(first, second), std::pair(second, first)}) {
      KeepWhole(one, absl::StrCat(by, " ties it to ", Quote(variables_[other].name)));
    }
    const int first_leader = Leader(first);
    const int second_leader = Leader(second);
    leader_[std::max(first_leader, second_leader)] = std::min(first_leader, second_leader);
  }

  // `by` is the op that passes the claim on, if one does.
  void Claim(SlicedProgram& side, int var, int parameter, bool is_cut, const Op* by = nullptr) {
    if (side.var_parameter[var] == parameter) return;
    if (const absl::string_view name = side.flow.name(var); on_both_sides_.contains(name)) {
      KeepWhole(parameter, absl::StrCat("its update uses ", Quote(name), ", as trainers do"));
      if (!side.flow.scalar(var)) return;
      is_cut = false;
    }
    if (side.var_parameter[var] != kReplicated) {
      return Tie(side.var_parameter[var], parameter,
                 by == nullptr ? Quote(side.flow.name(var)) : "op " + Quote(by->type));
    }
    side.var_parameter[var] = parameter;
    side.var_is_cut[var] = is_cut;
    claimed_.emplace_back(&side, var);
  }

  // The rows of a sparse gradient may be declared unknown.
  bool HasShapeOf(const SlicedProgram& side, int var, int parameter) const {
    const Var& declared = *side.flow.declaration(var);
    const Shape& wanted = variables_[parameter].shape;
    const std::span<const int64_t> shape = declared.shape();
    if (side.flow.scalar(var)) return variables_[parameter].elements() == 1;
    return declared.is_tensor() && !shape.empty() && shape.size() == wanted.size() &&
           (shape[0] == wanted[0] || shape[0] < 0) &&
           std::equal(shape.begin() + 1, shape.end(), wanted.begin() + 1);
  }

  // Broadcasting along an axis, for one, makes a per-element op need more than its own block.
  bool ShapesAllowBlocks(const SlicedProgram& side, int op, int parameter) const {
    const auto is_shaped = [&](int var) { return HasShapeOf(side, var, parameter); };
    const auto is_scalar = [&](int var) { return side.flow.scalar(var); };
    const auto fits = [&](int var) { return is_shaped(var) || is_scalar(var); };
    return (std::ranges::any_of(side.flow.writes(op), is_shaped) ||
            std::ranges::all_of(side.flow.reads(op), is_scalar, &Dataflow::Read::var)) &&
           std::ranges::all_of(side.flow.writes(op), fits) &&
           std::ranges::all_of(side.flow.reads(op), fits, &Dataflow::Read::var);
  }

  std::string WhyNotByBlocks(const SlicedProgram& side, const Op& op) const {
    const std::string type = Quote(op.type);
    if (&side == &slicing_.startup) return absl::StrCat("op ", type, " initialises it as a whole");
    if (op.type == kReduceOp) {
      return "its update needs a norm of parameter or state, which async pservers cannot share";
    }
    if (ActionOf(op) == OpAction::kReduces) {
      return absl::StrCat("op ", type, " of its update reduces over all of it");
    }
    return absl::StrCat("op ", type, " of its update is not known to act per element");
  }

  void ClaimOp(SlicedProgram& side, int index, int parameter) {
    const Op& op = side.program.top().ops[index];
    if (side.op_parameter[index] == parameter) return;
    if (side.op_parameter[index] != kReplicated) {
      return Tie(side.op_parameter[index], parameter, "op " + Quote(op.type));
    }
    side.op_parameter[index] = parameter;
    if (op.type == kReduceOp && exchanges_totals_) return;

    const OpAction action = ActionOf(op);
    // Noise drawn in every step would differ with the cut; initial values are keyed by element.
    const bool fills = action == OpAction::kFill ||
                       (action == OpAction::kRandomFill && &side == &slicing_.startup);
    if (!(action == OpAction::kPerElement || fills) || !ShapesAllowBlocks(side, index, parameter)) {
      whole_ops_.emplace_back(&side, index);
      return;
    }
    for (const int var : side.flow.writes(index)) {
      const bool is_cut = HasShapeOf(side, var, parameter);
      if (!is_cut) slicing_.constraints[parameter].one_block_per_pserver = true;
      Claim(side, var, parameter, is_cut, &op);
    }
    for (const Dataflow::Read read : side.flow.reads(index)) {
      if (!side.flow.scalar(read.var)) Claim(side, read.var, parameter, true, &op);
    }
  }

  const std::vector<Variable>& variables_;
  const bool exchanges_totals_;
  Slicing& slicing_;
  const absl::flat_hash_set<absl::string_view> on_both_sides_;
  std::vector<int> leader_;
  std::deque<std::pair<SlicedProgram*, int>> claimed_;    // Variables whose ops are yet to claim.
  std::deque<std::pair<SlicedProgram*, int>> whole_ops_;  // Ops whose results are yet to claim.
};

}  // namespace

SlicedProgram::SlicedProgram(const Program& whole)
    : program(whole),
      flow(whole),
      op_parameter(flow.op_count(), kReplicated),
      var_parameter(flow.var_count(), kReplicated),
      var_is_cut(flow.var_count(), false) {}

Slicing SliceModel(const Model& model, bool exchanges_totals) {
  Slicing slicing{SlicedProgram(model.update), SlicedProgram(model.update_startup)};
  Slicer(model, exchanges_totals, slicing).Run();
  return slicing;
}

}  // namespace blockmap
