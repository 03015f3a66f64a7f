#include "transpiler/analysis/warnings.h"

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "transpiler/analysis/op_traits.h"
#include "transpiler/base/text.h"

namespace blockmap {
namespace {

// The variables that the rates are plain multiples of and that no op writes.
std::vector<std::string> UnscheduledRates(const Model& model) {
  absl::flat_hash_set<absl::string_view> wanted(model.map.learning_rates.begin(),
                                                model.map.learning_rates.end());
  const std::vector<Op>& ops = model.update.top().ops;
  for (size_t index = ops.size(); index-- > 0;) {
    const Op& op = ops[index];
    bool writes_rate = false;
    ForEachArg(op.outputs, [&](const std::string& name) { writes_rate |= wanted.erase(name) > 0; });
    if (writes_rate && IsOneOf(op.type, {"scale", "cast"}) && op.Input("X") != op.Output("Out")) {
      wanted.insert(op.Input("X"));
    }
  }
  std::vector<std::string> rates(wanted.begin(), wanted.end());
  std::ranges::sort(rates);
  return rates;
}

// Paddle 2 makes a constant rate and an LRScheduler's alike, but by different calls.
std::string WhyRateIsSetOutside(const std::string& rate, const Op& initializer, bool paddle2) {
  const std::vector<std::string> stack = initializer.GetStrings("op_callstack");
  const bool is_constant = std::ranges::any_of(stack, [](const std::string& line) {
    return absl::StrContains(line, "in create_global_var");
  });
  if (initializer.GetFloat("value", 1) == 0) return "starts at 0 and no op changes it";
  if (!absl::StrContains(rate, "learning_rate")) return "is a variable that no op changes";
  if (!paddle2 || is_constant) return "";
  return stack.empty() ? "may belong to an LRScheduler, which leaves only its first value"
                       : "belongs to an LRScheduler, which leaves only its first value";
}

void WarnOfOutsideRates(const Model& model, std::vector<std::string>& warnings) {
  const std::vector<std::string> rates = UnscheduledRates(model);
  absl::flat_hash_map<absl::string_view, const Op*> initializers;
  for (const std::string& rate : rates) initializers[rate] = nullptr;
  for (const Op& op : model.update_startup.top().ops) {
    const auto found = initializers.find(op.Output("Out"));
    if (found != initializers.end()) found->second = &op;
  }
  const bool paddle2 = IsFromPaddle2OrLater(model.trainer);
  for (const std::string& rate : rates) {
    const Op* initializer = initializers[rate];
    const std::string why =
        initializer == nullptr ? "" : WhyRateIsSetOutside(rate, *initializer, paddle2);
    if (why.empty()) continue;
    warnings.push_back(absl::StrCat(
        "learning rate ", Quote(rate), " ", why,
        "; a rate that is set from outside the graph stays at ", initializer->GetFloat("value"),
        " on pservers unless trainers set it, as --learning-rate does"));
  }
  for (const std::string& name : model.pushed_scalars) {
    if (name.starts_with("blockmap.")) continue;  // The Python adapters feed these themselves.
    warnings.push_back(absl::StrCat("the update reads ", Quote(name),
                                    ", a learning rate or other setting that is fed from outside "
                                    "the graph; all trainers must feed the same value each step"));
  }
}

void WarnOfBatchDependence(const Program& trainer, std::vector<std::string>& warnings) {
  absl::flat_hash_set<absl::string_view> warned;
  for (const OpBlock& block : trainer.blocks) {
    for (const Op& op : block.ops) {
      const bool normalises =
          IsOneOf(op.type, {"batch_norm", "sync_batch_norm", "inplace_abn", "center_loss"}) &&
          !op.GetBool("use_global_stats") && !op.GetBool("is_test");
      const bool clips_error = op.type == "clip" && RoleOf(op) == Role::kBackward;
      const bool divides_by_count =
          op.type == "sigmoid_cross_entropy_with_logits" && op.GetBool("normalize");
      if ((normalises || clips_error || divides_by_count) && warned.insert(op.type).second) {
        warnings.push_back(absl::StrCat(
            "op ", Quote(op.type), clips_error ? " in the backward pass" : "",
            " sees each trainer's share of the batch, so several trainers will not equal one "
            "process"));
      }
    }
  }
}

}  // namespace

std::vector<std::string> LearningRates(const Program& update) {
  std::vector<std::string> rates;
  absl::flat_hash_set<absl::string_view> seen;
  for (const OpBlock& block : update.blocks) {
    for (const Op& op : block.ops) {
      for (const std::string& rate : op.Inputs("LearningRate")) {
        if (seen.insert(rate).second) rates.push_back(rate);
      }
    }
  }
  return rates;
}

std::vector<std::string> Warnings(const Model& model) {
  std::vector<std::string> warnings;
  WarnOfOutsideRates(model, warnings);
  WarnOfBatchDependence(model.trainer, warnings);
  return warnings;
}

}  // namespace blockmap
