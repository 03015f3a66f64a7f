#include "transpiler/analysis/loss_factors.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/op_traits.h"
#include "plan/pir/source.h"

namespace blockmap {
namespace {

// All of a step's totals travel in one message.
constexpr int64_t kMaxElementsOfATotal = 4096;

bool AddsUp(Extent extent) {
  return extent == Extent::kCount || extent == Extent::kSum || extent == Extent::kMean;
}

}  // namespace

LossFactors::LossFactors(const Program& main, const Dataflow& flow, const StepSplit& split,
                         const SampleFlow& samples)
    : main_(main),
      ops_(main.top().ops),
      flow_(flow),
      split_(split),
      samples_(samples),
      follows_total_(ops_.size(), false) {
  for (int op = 0; op < flow.op_count(); ++op) {
    if (!split.needs_samples[op] || split.backward[op] || samples.NeedsParameters(op)) continue;
    follows_total_[op] = std::ranges::any_of(
        flow.reads(op), [&](Dataflow::Read read) { return FollowsTotal(read, op); });
  }
}

bool LossFactors::FollowsTotal(Dataflow::Read read, int reader) const {
  const Extent extent = samples_.ExtentOf(flow_.name(read.var), reader);
  if (extent == Extent::kNone || extent == Extent::kShape) return false;
  if (extent == Extent::kPerSample)
    return read.writer != Dataflow::kNone && follows_total_[read.writer];
  // A count that gives the samples' tensor its shape is the trainer's own.
  const auto is_per_sample = [&](int var) {
    return samples_.ExtentOf(flow_.name(var), reader + 1) == Extent::kPerSample;
  };
  const bool shapes = IsOneOf(BareType(ops_[reader]),
                              {"reshape2", "fill_constant", "range", "full_with_tensor", "expand",
                               "expand_v2", "tile", "arange", "slice", "sequence_mask"}) &&
                      std::ranges::any_of(flow_.writes(reader), is_per_sample);
  const Var* count = flow_.declaration(read.var);
  return !shapes || count == nullptr || absl::StrContains(DataTypeName(count->dtype()), "float");
}

bool LossFactors::Add(const std::string& factor, int product) {
  const Extent extent = samples_.ExtentOf(factor, product);
  const Dataflow::Read start = {flow_.Find(factor), flow_.WriterOf(factor, product)};
  if (extent == Extent::kShape) return false;
  if (extent == Extent::kNone || !FollowsTotal(start, product)) return true;
  std::map<int, bool> totals;
  std::set<int> derived;
  for (std::vector<Dataflow::Read> pending = {start}; !pending.empty();) {
    const Dataflow::Read value = pending.back();
    pending.pop_back();
    const Extent own = samples_.ExtentOf(flow_.name(value.var), value.writer + 1);
    if (AddsUp(own) && !follows_total_[value.writer]) {
      totals[value.var] = own == Extent::kMean;
      continue;
    }
    if (!derived.insert(value.writer).second) continue;
    for (const Dataflow::Read read : flow_.reads(value.writer)) {
      const Extent its = samples_.ExtentOf(flow_.name(read.var), value.writer);
      // Such as a maximum over the samples, or a sum of terms that need another total first.
      if (its == Extent::kShape || (its == Extent::kPerSample && own != its)) return false;
      if (FollowsTotal(read, value.writer)) pending.push_back(read);
    }
  }
  if (totals.empty()) return false;
  totals_.merge(totals);
  derived_.merge(derived);
  products_.insert(product);
  factors_.insert(factor);
  return true;
}

void LossFactors::AddOwnDivisor(const std::string& name) {
  const int var = flow_.Find(name);
  if (var == Dataflow::kNone) return;
  totals_[var] = false;
  factors_.insert(name);
}

// Only the backward pass gets the whole batch's factors, so no gradient may need a value of the
// forward pass that they have scaled.
absl::Status LossFactors::CheckOnlyScales(const std::vector<bool>& is_upstream,
                                          const std::vector<bool>& is_linear) const {
  std::vector<bool> is_scaled(ops_.size(), false);
  for (int op = 0; op < flow_.op_count(); ++op) {
    if (!is_upstream[op] || derived_.contains(op)) continue;
    bool reads_scaled = false;
    bool reads_factor = false;
    for (const Dataflow::Read read : flow_.reads(op)) {
      reads_scaled |= read.writer != Dataflow::kNone && is_scaled[read.writer];
      reads_factor |= derived_.contains(read.writer) || totals_.contains(read.var);
    }
    is_scaled[op] = reads_scaled || products_.contains(op);
    const bool misuses_factor =
        reads_factor && !products_.contains(op) && samples_.NeedsParameters(op);
    if ((reads_scaled && !is_linear[op]) || misuses_factor) {
      return BadInput("op ", Quote(ops_[op].type), " needs a figure of the whole batch, and does ",
                      "more than scale the loss by it");
    }
  }
  return absl::OkStatus();
}

absl::Status LossFactors::AddGradientsOf(int sum, LossWeighing& weighing) const {
  const Op& op = ops_[sum];
  const std::string type =
      absl::StrCat(op.pir_op < 0 ? op.type : main_.pir->document.ops[op.pir_op].name, "_grad");
  bool is_found = false;
  for (const int reader : flow_.readers(flow_.Find(op.Input("X")))) {
    if (ops_[reader].type != type || flow_.writes(reader).empty()) continue;
    for (const Dataflow::Read read : flow_.reads(reader)) {
      if (read.writer == Dataflow::kNone || !split_.backward[read.writer]) continue;
      const Var* gradient = flow_.declaration(read.var);
      // The terms may also be summed along another axis.
      if (gradient == nullptr || !ElementCount(gradient->shape())) continue;
      const std::string result(flow_.name(flow_.writes(reader).front()));
      const auto is_known = [&](const auto& each) { return each.reader_result == result; };
      if (std::ranges::none_of(weighing.sum_gradients, is_known)) {
        weighing.sum_gradients.push_back(
            {gradient->name, result, means_of_picked_.contains(sum) ? op.Input("X") : ""});
      }
      is_found = true;
    }
  }
  if (is_found || !samples_.NeedsParameters(sum)) return absl::OkStatus();
  return BadInput("the sum in op ", Quote(op.type), " has no gradient op of its own");
}

absl::StatusOr<LossWeighing> LossFactors::Weighing(const std::vector<int>& sums,
                                                   const std::vector<bool>& is_upstream,
                                                   const std::vector<bool>& is_linear) const {
  RETURN_IF_ERROR(CheckOnlyScales(is_upstream, is_linear));
  LossWeighing weighing = {.factors = {factors_.begin(), factors_.end()}};
  for (const int sum : sums) {
    if (split_.backward[sum]) return BadInput("it has a value for each sample, and a factor");
    RETURN_IF_ERROR(AddGradientsOf(sum, weighing));
  }
  std::vector<int> written;
  for (const auto& [var, is_mean] : totals_) {
    const Var* total = flow_.declaration(var);
    if (total == nullptr || ElementCount(total->shape()).value_or(-1) > kMaxElementsOfATotal) {
      return BadInput("its factor ", Quote(flow_.name(var)), " is no tensor of up to ",
                      kMaxElementsOfATotal, " numbers");
    }
    weighing.totals.push_back({total->name, is_mean});
    written.push_back(var);
  }
  for (const int op : derived_) {
    if (!ops_[op].SubBlocks().empty() || ops_[op].FindAttr("regions") != nullptr) {
      return BadInput("a factor of it comes from op ", Quote(ops_[op].type));
    }
    for (const int var : flow_.writes(op)) {
      weighing.derived.emplace_back(flow_.name(var));
      written.push_back(var);
    }
  }
  for (const auto& each : weighing.sum_gradients) written.push_back(flow_.Find(each.reader_result));
  for (const int var : written) {
    if (flow_.writers(var).size() == 1 && flow_.declaration(var) != nullptr &&
        !flow_.persistable(var))
      continue;
    return BadInput(Quote(flow_.name(var)), ", which weighs it, changes during the step");
  }
  return weighing;
}

}  // namespace blockmap
