#include "transpiler/analysis/loss.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "plan/op_traits.h"
#include "transpiler/analysis/loss_factors.h"
#include "transpiler/analysis/samples.h"

namespace blockmap {
namespace {

// Walks back from each loss through ops that are linear. Above the ops that reduce the samples,
// all must be. Below them the walk only looks for more factors, and ends at the first that is not.
class LossWalk {
 public:
  LossWalk(const Program& main, const Dataflow& flow, const StepSplit& split)
      : ops_(main.top().ops),
        flow_(flow),
        split_(split),
        samples_(main, flow, split),
        factors_(main, flow, split, samples_),
        is_upstream_(ops_.size(), false),
        is_reached_(ops_.size(), false),
        is_linear_(ops_.size(), false) {}

  Loss Run() && {
    for (const int seed : Seeds()) {
      const std::string name(LossOf(ops_[seed]));
      if (loss_.name.empty()) loss_.name = name;
      is_upstream_[flow_.WriterOf(name, seed)] = true;
      // Seeding a loss of one value a sample with ones differentiates their sum.
      if (samples_.ExtentOf(name, seed) == Extent::kPerSample) sums_.push_back(seed);
      Follow(name, seed);
    }
    for (int op = flow_.op_count() - 1; op >= 0; --op) {
      if (is_reached_[op]) Visit(op);
      for (const Dataflow::Read read : flow_.reads(op)) {
        if (is_upstream_[op] && read.writer != Dataflow::kNone) is_upstream_[read.writer] = true;
      }
    }
    if (!has_mean_ && sums_.empty()) Unclear("no op reduces over the samples");
    const bool needs_weighing =
        !factors_.empty() || (!sums_.empty() && (has_mean_ || has_penalty_));
    if (needs_weighing) Weigh();
    FindWhereSamplesMeet();
    if (loss_.why_unclear.empty()) {
      loss_.reduction = has_mean_ || needs_weighing ? LossReduction::kMean : LossReduction::kSum;
    }
    return std::move(loss_);
  }

 private:
  // A ProgramDesc names the gradient after it. PIR's has no name, and takes the loss's shape.
  static absl::string_view LossOf(const Op& seed) {
    absl::string_view name = seed.Output("Out");
    if (absl::ConsumeSuffix(&name, kGradientSuffix)) return name;
    return HasLossRole(seed) ? absl::string_view(seed.Input("X")) : "";
  }

  // The ops that start a backward pass.
  std::vector<int> Seeds() const {
    std::vector<int> marked;
    std::vector<int> unmarked;
    for (int op = 0; op < flow_.op_count(); ++op) {
      if (split_.backward[op] && IsOneOf(ops_[op].type, {"fill_constant", "fill_any_like"}) &&
          flow_.WriterOf(LossOf(ops_[op]), op) != Dataflow::kNone &&
          ops_[op].GetFloat("value", 1) != 0) {
        (HasLossRole(ops_[op]) ? marked : unmarked).push_back(op);
      }
    }
    return marked.empty() ? unmarked : marked;
  }

  void Unclear(absl::string_view why) {
    if (loss_.why_unclear.empty()) loss_.why_unclear = std::string(why);
  }

  bool IsPerSample(int op) const {
    return std::ranges::any_of(flow_.writes(op), [&](int var) {
      return samples_.ExtentOf(flow_.name(var), op + 1) == Extent::kPerSample;
    });
  }

  void Follow(const std::string& term, int reader) {
    const int writer = flow_.WriterOf(term, reader);
    if (samples_.ExtentOf(term, reader) == Extent::kNone) {
      has_penalty_ |= !IsPerSample(reader) && samples_.NeedsParameters(term, reader);
    } else if (writer != Dataflow::kNone) {
      is_reached_[writer] = true;
    }
  }

  void VisitReduction(int index, Extent reduction) {
    const Op& op = ops_[index];
    const std::string& x = op.Input("X");
    // It divides by the weight of the samples that it does not ignore.
    if (BareType(op) == "nll_loss" && reduction == Extent::kMean) {
      factors_.AddOwnDivisor(op.Output(op.pir_op < 0 ? "Total_weight" : "Out1"));
      reduction = Extent::kSum;
    }
    if (reduction == Extent::kMean && samples_.IsSelection(x, index)) {
      factors_.AddMeanOfPicked(index);
      reduction = Extent::kSum;
    }
    if (reduction == Extent::kSum) sums_.push_back(index);
    has_mean_ |= reduction == Extent::kMean;
    const Var* terms = flow_.Declaration(x);
    loss_.averages_sequence_steps |= reduction == Extent::kMean && terms != nullptr &&
                                     terms->desc->type().lod_tensor().lod_level() > 0;
    is_linear_[index] = IsOneOf(op.type, {"mean", "reduce_mean", "reduce_sum"});
    if (is_linear_[index]) Follow(x, index);
  }

  void VisitProduct(int index, const std::string& term, const std::string& factor) {
    const bool is_per_sample = IsPerSample(index);
    const Extent extent = samples_.ExtentOf(factor, index);
    if (samples_.NeedsParameters(factor, index)) {
      if (is_per_sample) return;
      has_trained_factor_ = true;
      if (extent != Extent::kNone) return UnclearFactor(index, factor);
    } else if (!factors_.Add(factor, index) && !is_per_sample) {
      return UnclearFactor(index, factor);
    }
    scales_whole_loss_ |= !is_per_sample && extent != Extent::kNone;
    is_linear_[index] = true;
    Follow(term, index);
  }

  void UnclearFactor(int index, const std::string& factor) {
    Unclear(absl::StrCat("op ", Quote(ops_[index].type), " scales it by ", Quote(factor),
                         ", which depends on the samples and is no count of them"));
  }

  void Visit(int index) {
    const Op& op = ops_[index];
    const std::string& x = op.Input("X");
    const std::string& y = op.Input("Y");
    if (const std::optional<Extent> reduction = samples_.ReductionOf(index)) {
      return VisitReduction(index, *reduction);
    }
    const auto is_term = [&](const std::string& name) {
      const bool needs_samples = samples_.ExtentOf(name, index) != Extent::kNone;
      return std::pair(needs_samples, samples_.NeedsParameters(name, index));
    };
    if (op.type == "elementwise_mul" && is_term(y) > is_term(x)) return VisitProduct(index, y, x);
    if (IsOneOf(op.type, {"elementwise_mul", "elementwise_div"})) return VisitProduct(index, x, y);
    if (!op.Input("ScaleTensor").empty()) return VisitProduct(index, x, op.Input("ScaleTensor"));
    if (IsOneOf(op.type, {"sum", "elementwise_add", "elementwise_sub", "scale", "cast", "assign",
                          "concat", "stack", "reshape", "reshape2", "squeeze2", "unsqueeze2",
                          "mean", "reduce_mean", "reduce_sum"})) {
      is_linear_[index] = true;
      for (const std::string& term : op.Inputs("X")) Follow(term, index);
      if (!y.empty()) Follow(y, index);
    } else if (!IsPerSample(index)) {
      Unclear(absl::StrCat("it comes from op ", Quote(op.type), ", which is not linear"));
    }
  }

  void Weigh() {
    if (has_trained_factor_) Unclear("it has a trained factor, and is no plain mean or sum");
    const absl::StatusOr<LossWeighing> weighing =
        factors_.Weighing(sums_, is_upstream_, is_linear_);
    if (weighing.ok()) {
      loss_.weighing = *weighing;
    } else if (!sums_.empty() || scales_whole_loss_) {
      Unclear(weighing.status().message());
    }  // Otherwise it is still a mean, of terms in which samples meet.
  }

  void FindWhereSamplesMeet() {
    for (int index = 0; index < flow_.op_count(); ++index) {
      if (!is_upstream_[index] || (!loss_.weighing.empty() && factors_.Accounts(index))) continue;
      const Op& op = ops_[index];
      const bool normalises =
          (BareType(op) == "sigmoid_cross_entropy_with_logits" && op.GetBool("normalize")) ||
          (IsOneOf(op.type, {"elementwise_mul", "elementwise_div", "scale"}) &&
           samples_.SpreadsFigure(index));
      if (normalises && !sums_.empty()) {
        Unclear(absl::StrCat("it is a sum of terms that op ", Quote(op.type),
                             " scales by a figure of the whole batch"));
      }
      if (loss_.where_samples_meet.empty() && !flow_.writes(index).empty() &&
          samples_.MixesSamples(index)) {
        loss_.where_samples_meet = absl::StrCat("op ", Quote(op.type), ", which makes ",
                                                Quote(flow_.name(flow_.writes(index).front())));
      }
    }
  }

  const std::vector<Op>& ops_;
  const Dataflow& flow_;
  const StepSplit& split_;
  const SampleFlow samples_;
  LossFactors factors_;
  std::vector<bool> is_upstream_;  // Of a loss.
  std::vector<bool> is_reached_;
  std::vector<bool> is_linear_;
  std::vector<int> sums_;
  bool has_mean_ = false;
  bool has_penalty_ = false;
  bool has_trained_factor_ = false;
  bool scales_whole_loss_ = false;
  Loss loss_;
};

}  // namespace

Loss AnalyzeLoss(const Program& main, const Dataflow& flow, const StepSplit& split) {
  return LossWalk(main, flow, split).Run();
}

}  // namespace blockmap
