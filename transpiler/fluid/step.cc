#include <bit>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "plan/op_traits.h"
#include "transpiler/fluid/emit.h"

namespace blockmap::fluid {
namespace {

bool IsSparseAdam(const Op& op, const Dataflow& flow) {
  const Var* gradient = op.type == "adam" ? flow.Declaration(op.Input("Grad")) : nullptr;
  return gradient != nullptr && gradient->is_sparse();
}

class StepWriter {
 public:
  StepWriter(const Wiring& wiring, const Step& update, std::span<const int> ranks)
      : wiring_(wiring),
        names_(wiring.names()),
        update_(update),
        flow_(update.program),
        ranks_(ranks) {
    step_.program = EmptyProgramLike(update.program);
    step_.program.top().vars = update.program.top().vars;
    for (const Op& op : update.program.top().ops) {
      if (!IsSparseAdam(op, flow_)) continue;
      (op.GetBool("lazy_mode") ? under_lazy_adam_ : under_eager_adam_).insert(op.Input("Param"));
    }
  }

  void TakeScalar(const Var& fed) {
    Out().Add("assign", {{"X", {Source(wiring_.Scalar(fed, ranks_.front()))}}}, {fed.name});
    EndLane(SlicedProgram::kReplicated);
  }

  void Merge(const Owned& owned) {
    const Variable& variable = *owned.variable;
    const Block& block = *owned.block;
    const Var& gradient =
        *flow_.Declaration(absl::StrCat(variable.gradient, BlockSuffix(variable, block)));
    const bool may_be_empty = variable.push_rows && variable.blocks.size() > 1;
    std::vector<std::string> parts;
    if (variable.push_rows && !gradient.is_sparse()) {
      parts.push_back(Out().Constant(names_.Derived(block.name, "zeros"), gradient.dtype(),
                                     BlockShape(variable, block), 0));
    }
    // A step may bring a block no rows. Stock's optimizers then skip it or fail, while in one
    // process they would still move its rows and advance their beta powers. A row of zeros prevents
    // that, except under lazy Adam, for which such a row is not the same as none.
    if (may_be_empty && under_lazy_adam_.contains(block.name)) {
      may_be_skipped_.insert(block.name);
    } else if (may_be_empty || (variable.push_rows && under_eager_adam_.contains(block.name))) {
      parts.push_back(ZeroRow(variable, block));
    }
    for (const int rank : ranks_) parts.push_back(Source(wiring_.Gradient(variable, block, rank)));
    Out().Add("sum", {{"X", parts}}, {gradient.name});
    if (may_be_empty && !wiring_.sync()) {
      // No rows means no message, so the next step must not find this one's.
      const Var nothing = wiring_.Gradient(variable, block, ranks_.front())
                              .WithName(names_.Derived(block.name, "no_rows"));
      Out().Add("sum", {{"X", {Out().Declare(nothing)}}}, {parts.back()});
    }
    if (ranks_.size() > 1 && wiring_.map().loss_reduction == LossReduction::kMean) {
      Average(gradient);
    }
    EndLane(owned.lane);
  }

  Step Finish() && {
    for (size_t index = 0; index < update_.lanes.size(); ++index) {
      Op op = update_.program.top().ops[index];
      if (op.type == "adam" && may_be_skipped_.contains(op.Input("Param"))) {
        AdvancePower("Beta1", op.GetFloat("beta1"), op);
        AdvancePower("Beta2", op.GetFloat("beta2"), op);
      }
      AppendOp(update_.program, std::move(op), step_.program);
      EndLane(update_.lanes[index]);
    }
    return std::move(step_);
  }

 private:
  OpWriter Out() { return OpWriter(step_.program.top()); }
  void EndLane(int lane) { step_.lanes.resize(step_.program.top().ops.size(), lane); }
  std::string Source(const Var& sent) const {
    return wiring_.sync() ? sent.name : KeptName(wiring_, sent.name);
  }

  // A lookup's gradient is the only op that makes selected rows out of a tensor. The row is the
  // last one: until it has met that, Adam reads on past the end of a gradient's list of rows, where
  // those of an earlier step may lie.
  std::string ZeroRow(const Variable& variable, const Block& block) {
    const auto last = static_cast<double>(BlockShape(variable, block).front() - 1);
    const std::string id =
        Out().Constant(names_.Derived(block.name, "row_id"), proto::VarType::INT64, {1, 1}, last);
    const std::string values = Out().Constant(names_.Derived(block.name, "row_values"),
                                              TypeOf(variable), {1, variable.row_elements()}, 0);
    std::string row =
        Out().Declare(TensorVar(names_.Derived(block.name, "zero_row"), TypeOf(variable),
                                BlockShape(variable, block), proto::VarType::SELECTED_ROWS));
    Out()
        .Add("lookup_table_grad", {{"W", {block.name}}, {"Ids", {id}}, {"Out@GRAD", {values}}}, {},
             // A gradient op has no defaults.
             {BoolAttr("is_sparse", true), BoolAttr("grad_inplace", false),
              LongAttr("padding_idx", -1)})
        .outputs = {{"W@GRAD", {row}}};
    return row;
  }

  // The factor of `scale` is a float32, which holds 1/T only if T is a power of two. Selected rows
  // cannot be divided, so they are multiplied by the nearest value of their own type.
  void Average(const Var& gradient) {
    const auto count = static_cast<double>(ranks_.size());
    const bool is_sparse = gradient.is_sparse();
    if (std::has_single_bit(ranks_.size()) ||
        (is_sparse && gradient.dtype() == proto::VarType::FP32)) {
      Out().Add("scale", {{"X", {gradient.name}}}, {gradient.name},
                {FloatAttr("scale", static_cast<float>(1 / count))});
      return;
    }
    const std::string operand =
        Out().Constant(names_.Derived(gradient.name, "mean"), gradient.dtype(), {1},
                       is_sparse ? 1 / count : count);
    Out().Add(is_sparse ? "elementwise_mul" : "elementwise_div",
              {{"X", {gradient.name}}, {"Y", {operand}}}, {gradient.name});
  }

  // Leaves `adam` a copy of the power to work on, and advances the power itself in every step.
  void AdvancePower(const std::string& beta, double value, Op& adam) {
    const std::string power = adam.Input(beta + "Pow");
    const Var* declared = flow_.Declaration(power);
    if (declared == nullptr) return;
    const std::string copy =
        Out().Declare(declared->WithName(names_.Derived(power, "copy")).WithPersistable(false));
    Out().Add("assign", {{"X", {power}}}, {copy});
    if (const std::string& tensor = adam.Input(beta + "Tensor"); !tensor.empty()) {
      Out().Add("elementwise_mul", {{"X", {copy}}, {"Y", {tensor}}}, {power});
    } else {
      Out().Add("scale", {{"X", {copy}}}, {power}, {FloatAttr("scale", static_cast<float>(value))});
    }
    adam.SetInputs(beta + "Pow", {copy});
    adam.SetOutputs(beta + "PowOut", {copy});
  }

  const Wiring& wiring_;
  const NameMaker& names_;
  const Step& update_;
  const Dataflow flow_;
  const std::span<const int> ranks_;
  absl::flat_hash_set<absl::string_view> under_lazy_adam_;
  absl::flat_hash_set<absl::string_view> under_eager_adam_;
  absl::flat_hash_set<absl::string_view> may_be_skipped_;
  Step step_;
};

}  // namespace

std::string KeptName(const Wiring& wiring, const std::string& sent) {
  return wiring.names().Derived(sent, "kept");
}

Step CompleteStep(const Wiring& wiring, int pserver, std::span<const Owned> owned,
                  const Step& update, std::span<const int> ranks) {
  StepWriter writer(wiring, update, ranks);
  for (const Var& fed : wiring.of(pserver).scalars) writer.TakeScalar(fed);
  for (const Owned& each : owned) writer.Merge(each);
  return std::move(writer).Finish();
}

}  // namespace blockmap::fluid
