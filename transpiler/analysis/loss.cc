#include "transpiler/analysis/loss.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "plan/op_traits.h"

namespace blockmap {
namespace {

// Walks back from each loss, through ops that are linear, to those that collapse the batch.
class LossWalk {
 public:
  LossWalk(const Program& main, const Dataflow& flow, const StepSplit& split)
      : ops_(main.top().ops), flow_(flow), split_(split), visited_(ops_.size(), false) {
    for (int var = 0; var < flow.var_count(); ++var) {
      const Var* feed = flow.declaration(var);
      if (feed == nullptr || feed->persistable() || !flow.writers(var).empty() ||
          flow.readers(var).empty() || feed->shape().empty() || flow.scalar(var)) {
        continue;
      }
      if (ElementCount(feed->shape())) fixed_batch_sizes_.insert(feed->shape()[0]);
      batch_is_dynamic_ |= !ElementCount(feed->shape());
    }
  }

  Loss Run() && {
    for (const int seed : Seeds()) {
      const std::string name(LossOf(ops_[seed]));
      if (loss_.name.empty()) loss_.name = name;
      // Seeding a loss of one value a sample with ones differentiates their sum.
      if (BatchAxis(name) != Dataflow::kNone) {
        Found(LossReduction::kSum, seed);
      } else {
        Follow(name, seed);
      }
    }
    while (!pending_.empty()) {
      const int op = pending_.back();
      pending_.pop_back();
      Visit(op);
    }
    if (has_mean_ && !sums_.empty()) Unclear("it has both a mean and a sum");
    if (!sums_.empty() && has_penalty_) {
      Unclear("it adds a term without samples to a sum, which every trainer would count again");
    }
    if (!has_mean_ && sums_.empty()) Unclear("no op reduces over the samples");
    CheckSumsAreNotNormalised();
    if (loss_.why_unclear.empty()) {
      loss_.reduction = has_mean_ ? LossReduction::kMean : LossReduction::kSum;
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

  int BatchAxis(absl::string_view name) const {
    const Var* var = flow_.Declaration(name);
    if (var == nullptr || var->shape().empty()) return Dataflow::kNone;
    const auto shape = var->shape();
    const auto unknown = std::ranges::find_if(shape, [](int64_t size) { return size < 0; });
    if (unknown != shape.end()) return static_cast<int>(unknown - shape.begin());
    const bool fixed = !batch_is_dynamic_ && fixed_batch_sizes_.contains(shape[0]);
    return fixed && ElementCount(shape) != 1 ? 0 : Dataflow::kNone;
  }

  bool NeedsSamples(absl::string_view name, int reader) const {
    const int writer = flow_.WriterOf(name, reader);
    return writer == Dataflow::kNone
               ? BatchAxis(name) != Dataflow::kNone && !flow_.persistable(flow_.Find(name))
               : split_.needs_samples[writer];
  }

  void Unclear(absl::string_view why) {
    if (loss_.why_unclear.empty()) loss_.why_unclear = std::string(why);
  }

  void Found(LossReduction reduction, int op) {
    if (reduction == LossReduction::kSum) sums_.push_back(op);
    has_mean_ |= reduction == LossReduction::kMean;
  }

  void Follow(const std::string& term, int reader) {
    const int writer = flow_.WriterOf(term, reader);
    if (!NeedsSamples(term, reader)) {
      has_penalty_ |= writer == Dataflow::kNone ? flow_.persistable(flow_.Find(term))
                                                : split_.needs_parameters[writer];
    } else if (writer != Dataflow::kNone && !visited_[writer]) {
      visited_[writer] = true;
      pending_.push_back(writer);
    }
  }

  void Visit(int index) {
    const Op& op = ops_[index];
    const std::string& x = op.Input("X");
    const std::string& y = op.Input("Y");
    const bool is_mean = IsOneOf(op.type, {"mean", "reduce_mean"});
    if (is_mean || IsOneOf(op.type, {"reduce_sum", "squared_l2_norm", "l1_norm"})) {
      if (BatchAxis(x) != Dataflow::kNone) {
        Found(is_mean ? LossReduction::kMean : LossReduction::kSum, index);
        loss_.averages_sequence_steps |=
            is_mean && flow_.Declaration(x)->desc->type().lod_tensor().lod_level() > 0;
        return;
      }
      if (is_mean || op.type == "reduce_sum") return Follow(x, index);
    }
    const std::string reduction = op.GetString("reduction");
    if (reduction == "sum") return Found(LossReduction::kSum, index);
    if (IsOneOf(reduction, {"mean", "batchmean"}) && op.Input("Weight").empty()) {
      return Found(LossReduction::kMean, index);
    }
    if (IsOneOf(op.type, {"elementwise_mul", "elementwise_div"})) {
      if (!NeedsSamples(y, index)) return Follow(x, index);
      if (op.type == "elementwise_mul" && !NeedsSamples(x, index)) return Follow(y, index);
      return Unclear(absl::StrCat("op ", Quote(op.type), " scales it by ", Quote(y),
                                  ", which depends on the samples"));
    }
    if (IsOneOf(op.type, {"sum", "elementwise_add", "elementwise_sub", "scale", "cast", "assign",
                          "concat", "stack", "reshape", "reshape2", "squeeze2", "unsqueeze2"}) &&
        !NeedsSamples(op.Input("ScaleTensor"), index)) {
      for (const std::string& term : op.Inputs("X")) Follow(term, index);
      if (!y.empty()) Follow(y, index);
      return;
    }
    Unclear(absl::StrCat("it comes from op ", Quote(op.type), ", which is not linear"));
  }

  // sum(x / count) is a mean in all but name.
  void CheckSumsAreNotNormalised() {
    std::vector<bool> upstream(ops_.size(), false);
    for (const int op : sums_) upstream[op] = true;
    for (int index = flow_.op_count() - 1; index >= 0; --index) {
      if (!upstream[index]) continue;
      const Op& op = ops_[index];
      bool normalises = op.type == "sigmoid_cross_entropy_with_logits" && op.GetBool("normalize");
      const bool scales = IsOneOf(op.type, {"elementwise_mul", "elementwise_div", "scale"});
      for (const Dataflow::Read read : flow_.reads(index)) {
        if (read.writer == Dataflow::kNone || !split_.needs_samples[read.writer]) continue;
        upstream[read.writer] = true;
        normalises |= scales && flow_.scalar(read.var);
      }
      if (normalises) {
        Unclear(absl::StrCat("it is a sum of terms that op ", Quote(op.type),
                             " scales by a figure of the whole batch"));
      }
    }
  }

  const std::vector<Op>& ops_;
  const Dataflow& flow_;
  const StepSplit& split_;
  bool batch_is_dynamic_ = false;
  absl::flat_hash_set<int64_t> fixed_batch_sizes_;
  std::vector<bool> visited_;
  std::vector<int> pending_;
  std::vector<int> sums_;
  bool has_mean_ = false;
  bool has_penalty_ = false;
  Loss loss_;
};

}  // namespace

Loss AnalyzeLoss(const Program& main, const Dataflow& flow, const StepSplit& split) {
  return LossWalk(main, flow, split).Run();
}

}  // namespace blockmap
