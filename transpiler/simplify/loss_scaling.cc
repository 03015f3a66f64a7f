#include "absl/container/flat_hash_set.h"
#include "base/one_of.h"
#include "plan/op_traits.h"
#include "plan/plan.h"
#include "plan/program/dataflow.h"
#include "transpiler/simplify/simplify.h"

namespace blockmap {
namespace {

// Like the other scalars that blockmap feeds itself.
constexpr const char* kOverflow = "blockmap.overflow";

bool Checks(const Op& op) { return op.type == "check_finite_and_unscale"; }

class ScalingRemover {
 public:
  explicit ScalingRemover(Program& main)
      : main_(main), ops_(main.top().ops), flow_(main), keep_(ops_.size(), true) {}

  std::optional<Op> Run() && {
    for (int index = 0; index < flow_.op_count(); ++index) {
      if (!Visit(index)) return std::nullopt;
    }
    for (Op& op : ops_) {
      if (flags_.contains(op.Input("SkipUpdate"))) op.SetInputs("SkipUpdate", {kOverflow});
    }
    KeepOps(keep_, main_);
    main_.top().vars.push_back(TensorVar(kOverflow, proto::VarType::FP32, Shape{1}));
    unscale_.SetInputs("X", std::move(gradients_));
    return std::move(unscale_);
  }

 private:
  // False for anything but the ops that Paddle's decorator appends for one optimizer.
  bool Visit(int index) {
    const Op& op = ops_[index];
    const auto is_flag = [&](Dataflow::Read read) { return flags_.contains(flow_.name(read.var)); };
    const auto flags_read = std::ranges::count_if(flow_.reads(index), is_flag);
    if (IsOptimizer(op)) return flags_read == (flags_.contains(op.Input("SkipUpdate")) ? 1 : 0);
    if (!Checks(op) && flags_read == 0) return true;
    keep_[index] = false;
    if (Checks(op)) return AddCheck(op);
    if (op.type == "update_loss_scaling") return AddSchedule(op);
    flags_.insert(op.Output("Out"));
    return flags_read == std::ssize(flow_.reads(index)) &&
           IsOneOf(op.type, {"concat", "reduce_any", "pd_op.any", "memcpy", "pd_op.memcpy"});
  }

  bool UsesTheScale(const std::string& scale) {
    if (unscale_.Input("Scale").empty()) unscale_.SetInputs("Scale", {scale});
    return unscale_.Input("Scale") == scale && flow_.persistable(flow_.Find(scale));
  }

  bool AddCheck(const Op& op) {
    std::ranges::copy(op.Inputs("X"), std::back_inserter(gradients_));
    flags_.insert(op.Output("FoundInfinite"));
    return UsesTheScale(op.Input("Scale")) && std::ranges::equal(op.Inputs("X"), op.Outputs("Out"));
  }

  // With two types of gradients there are two of these, and the second only zeroes its own.
  bool AddSchedule(const Op& op) {
    if (op.GetBool("stop_update") || op.GetFloat("stop_update") != 0) return true;
    const bool is_first = unscale_.attrs.empty();
    unscale_.SetInputs("Steps", {op.Input("InGoodSteps"), op.Input("InBadSteps")});
    unscale_.SetOutputs("ScaleOut", {op.Input("PrevLossScaling")});
    unscale_.SetOutputs("StepsOut", {op.Input("InGoodSteps"), op.Input("InBadSteps")});
    const std::vector<int64_t> patience = {op.GetInt("incr_every_n_steps"),
                                           op.GetInt("decr_every_n_nan_or_inf")};
    unscale_.attrs = {LongsAttr("patience", patience),
                      DoubleAttr("growth", op.GetFloat("incr_ratio")),
                      DoubleAttr("backoff", op.GetFloat("decr_ratio"))};
    return is_first && op.Input("StopUpdate").empty() && UsesTheScale(op.Input("PrevLossScaling"));
  }

  Program& main_;
  std::vector<Op>& ops_;
  const Dataflow flow_;
  std::vector<bool> keep_;
  absl::flat_hash_set<std::string> flags_;  // Each says whether some gradients have overflowed.
  std::vector<std::string> gradients_;
  Op unscale_ = {.type = kUnscaleOp, .outputs = {{"Overflow", {kOverflow}}}};
};

}  // namespace

std::optional<Op> TakeOutLossScaling(Program& main) {
  if (std::ranges::none_of(main.top().ops, Checks)) return std::nullopt;
  return ScalingRemover(main).Run();
}

}  // namespace blockmap
