// Pservers take the mean of the trainers' gradients, by their shares of the samples. That is one
// process's gradient if each trainer divides by the whole batch's counts, and divides the gradient
// of each sum by its own share. The forward pass stays as it is, with the trainer's own figures.
#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "plan/op_traits.h"
#include "transpiler/analysis/tables.h"
#include "transpiler/passes/passes.h"

namespace blockmap {
namespace {

class LossWeigher {
 public:
  LossWeigher(const NameMaker& names, Model& model)
      : names_(names),
        model_(model),
        weighing_(model.loss_weighing),
        ops_(model.trainer.top().ops),
        flow_(model.trainer) {}

  void Run() && {
    std::vector<bool> is_early(ops_.size(), false);
    std::vector<int32_t> is_mean;
    exchange_.type = kSumOverTrainersOp;
    exchange_.inputs = {{"X"}};
    exchange_.outputs = {{"Out"}, {"InverseShare"}};
    for (const LossWeighing::Total& total : weighing_.totals) {
      MarkPrerequisites(flow_, flow_.LastWriter(flow_.Find(total.name)), is_early);
      exchange_.inputs[0].args.push_back(total.name);
      exchange_.outputs[0].args.push_back(DeclareWhole(total.name));
      is_mean.push_back(total.is_mean ? 1 : 0);
    }
    for (const LossWeighing::SumGradient& each : weighing_.sum_gradients) {
      if (each.picked.empty()) continue;
      MarkPrerequisites(flow_, flow_.LastWriter(flow_.Find(each.picked)), is_early);
    }
    exchange_.attrs = {IntsAttr("is_mean", is_mean)};
    for (const std::string& name : weighing_.derived) DeclareWhole(name);
    ComputeFactorsAgain();
    DivideSumsByShare();
    Finish(is_early);
  }

 private:
  std::string DeclareWhole(const std::string& name) {
    new_vars_.push_back(flow_.Declaration(name)->WithName(names_.Derived(name, "whole")));
    return whole_[name] = new_vars_.back().name;
  }

  void ComputeFactorsAgain() {
    std::vector<bool> is_derived(ops_.size(), false);
    for (const std::string& name : weighing_.derived) {
      is_derived[flow_.LastWriter(flow_.Find(name))] = true;
    }
    for (int index = 0; index < flow_.op_count(); ++index) {
      Op& op = ops_[index];
      if (is_derived[index]) {
        Op& copy = added_[index].emplace_back(op);
        for (const auto& [own, whole] : whole_) RenameInOp(own, whole, copy);
      } else if (RoleOf(op) == Role::kBackward || absl::StrContains(op.type, "_grad")) {
        for (const std::string& own : weighing_.factors) RenameInOp(own, whole_.at(own), op);
      }
    }
  }

  static void Append(absl::string_view slot, const std::string& name, std::vector<Slot>& slots) {
    if (slots.back().name != slot) slots.push_back({std::string(slot)});
    slots.back().args.push_back(name);
  }

  // Ahead of the op at `position`.
  void DivideByShare(const Var& gradient, const std::string& result, int position,
                     const std::string& picked = "") {
    const std::string inverse = names_.Derived(result, "inverse_share");
    const Shape ones(gradient.shape().size(), 1);
    new_vars_.push_back(TensorVar(inverse, gradient.dtype(), ones));
    if (picked.empty()) {
      exchange_.outputs[1].args.push_back(inverse);
    } else {
      Append("Picked", picked, exchange_.inputs);
      Append("PickedWeight", inverse, exchange_.outputs);
    }
    added_[position].push_back({.type = "elementwise_mul",
                                .inputs = {{"X", {gradient.name}}, {"Y", {inverse}}},
                                .outputs = {{"Out", {result}}},
                                .attrs = {IntAttr("axis", -1), BackwardRole(false)}});
  }

  void DivideSumsByShare() {
    for (const LossWeighing::SumGradient& each : weighing_.sum_gradients) {
      const int reader = flow_.LastWriter(flow_.Find(each.reader_result));
      const Var& gradient = *flow_.Declaration(each.name);
      const std::string weighed = names_.Derived(each.reader_result, "weighed");
      new_vars_.push_back(gradient.WithName(weighed));
      DivideByShare(gradient, weighed, reader, each.picked);
      RenameInOp(each.name, weighed, ops_[reader]);
    }
    for (const std::string& name : weighing_.statistics) {
      if (const Var* gradient = flow_.Declaration(name)) {
        DivideByShare(*gradient, name, flow_.LastWriter(flow_.Find(name)) + 1);
      }
    }
  }

  // The totals come as early as they can, so that Paddle's executor need seldom stop between the
  // two passes.
  void Finish(const std::vector<bool>& is_early) {
    std::vector<Op> ordered;
    for (size_t index = 0; index < ops_.size(); ++index) {
      if (is_early[index]) ordered.push_back(std::move(ops_[index]));
    }
    ordered.push_back(std::move(exchange_));
    for (int index = 0; index < std::ssize(ops_); ++index) {
      std::ranges::move(added_[index], std::back_inserter(ordered));
      if (!is_early[index]) ordered.push_back(std::move(ops_[index]));
    }
    std::ranges::move(added_[flow_.op_count()], std::back_inserter(ordered));
    model_.ops_before_update += ordered.size() - ops_.size();
    ops_ = std::move(ordered);
    std::ranges::move(new_vars_, std::back_inserter(model_.trainer.top().vars));
  }

  const NameMaker& names_;
  Model& model_;
  const LossWeighing& weighing_;
  std::vector<Op>& ops_;
  const Dataflow flow_;
  Op exchange_;
  std::map<std::string, std::string> whole_;         // The name of each value for the whole batch.
  absl::flat_hash_map<int, std::vector<Op>> added_;  // By the op that they precede.
  std::vector<Var> new_vars_;
};

}  // namespace

void WeighLoss(const NameMaker& names, Model& model) { LossWeigher(names, model).Run(); }

}  // namespace blockmap
