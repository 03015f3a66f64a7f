#include "transpiler/analysis/warnings.h"

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/op_traits.h"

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

struct OutsideRate {
  std::string name;
  double value = 0;
  const char* why = "";
  bool must_be_set = false;  // Otherwise its first value may well be the one that is meant.
};

bool IsParameter(const std::string& name, const Program& program) {
  const auto var = std::ranges::find(program.top().vars, name, &Var::name);
  return var != program.top().vars.end() && var->desc->is_parameter();
}

// Paddle 2 makes a constant rate and an LRScheduler's alike, but by different calls. In PIR the
// latter is a parameter.
std::optional<OutsideRate> AsOutsideRate(const std::string& rate, const Op& initializer,
                                         const Model& model, bool paddle2) {
  const std::vector<std::string> stack = initializer.GetStrings("op_callstack");
  const bool is_constant = std::ranges::any_of(stack, [](const std::string& line) {
    return absl::StrContains(line, "in create_global_var");
  });
  const double value = initializer.GetFloat("value", 1);
  const bool is_paddles = absl::StrContains(rate, "learning_rate");
  const bool may_be_scheduled =
      is_paddles && paddle2 && !is_constant && model.trainer.pir == nullptr;
  if (model.trainer.pir != nullptr ? IsParameter(rate, model.update)
                                   : may_be_scheduled && !stack.empty()) {
    return OutsideRate{rate, value, "belongs to an LRScheduler, which leaves only its first value",
                       /*must_be_set=*/true};
  }
  if (value == 0) {
    // Beside another rate, 0 is a way to freeze some parameters.
    return OutsideRate{rate, value, "starts at 0 and no op changes it",
                       /*must_be_set=*/model.map.learning_rates.size() == 1};
  }
  if (!is_paddles) return OutsideRate{rate, value, "is a variable that no op changes"};
  if (!may_be_scheduled) return std::nullopt;
  return OutsideRate{rate, value,
                     "may belong to an LRScheduler, which leaves only its first value"};
}

std::vector<OutsideRate> OutsideRates(const Model& model) {
  const std::vector<std::string> rates = UnscheduledRates(model);
  absl::flat_hash_map<absl::string_view, const Op*> initializers;
  for (const std::string& rate : rates) initializers[rate] = nullptr;
  for (const Op& op : model.update_startup.top().ops) {
    const auto found = initializers.find(op.Output("Out"));
    if (found != initializers.end()) found->second = &op;
  }
  const bool paddle2 = IsFromPaddle2OrLater(model.trainer);
  std::vector<OutsideRate> outside;
  for (const std::string& rate : rates) {
    const Op* initializer = initializers[rate];
    if (initializer == nullptr) continue;
    if (const auto found = AsOutsideRate(rate, *initializer, model, paddle2)) {
      outside.push_back(*found);
    }
  }
  return outside;
}

void WarnOfOutsideRates(const Model& model, std::vector<std::string>& warnings) {
  for (const OutsideRate& rate : OutsideRates(model)) {
    warnings.push_back(
        absl::StrCat("learning rate ", Quote(rate.name), " ", rate.why,
                     "; a rate that is set from outside the graph stays at ", rate.value,
                     " on pservers unless trainers set it, as --learning-rate does"));
  }
  for (const std::string& name : model.pushed_scalars) {
    if (name.starts_with("blockmap.")) continue;  // The Python adapters feed these themselves.
    warnings.push_back(absl::StrCat("the update reads ", Quote(name),
                                    ", a learning rate or other setting that is fed from outside "
                                    "the graph; all trainers must feed the same value each step"));
  }
}

// How an op's result depends on which samples one trainer sees together.
enum class BatchUse { kNone, kOwnStatistics, kSharedStatistics, kClipsError, kDividesByCount };

BatchUse BatchUseOf(const Op& op) {
  if (IsOneOf(op.type, {"batch_norm", "sync_batch_norm", "inplace_abn", "center_loss"}) &&
      !op.GetBool("use_global_stats") && !op.GetBool("is_test")) {
    const bool is_shared = op.type == "sync_batch_norm" || op.GetBool("use_sync_bn");
    return is_shared ? BatchUse::kSharedStatistics : BatchUse::kOwnStatistics;
  }
  if (op.type == "clip" && RoleOf(op) == Role::kBackward) return BatchUse::kClipsError;
  if (op.type == "sigmoid_cross_entropy_with_logits" && op.GetBool("normalize")) {
    return BatchUse::kDividesByCount;
  }
  return BatchUse::kNone;
}

// The first op of each type that depends on the batch.
std::vector<const Op*> BatchDependentOps(const Model& model) {
  std::vector<const Op*> ops;
  absl::flat_hash_set<std::pair<absl::string_view, BatchUse>> seen;
  for (const OpBlock& block : model.trainer.blocks) {
    // Under a summed loss, a sample's own gradient is the same however the batch is shared.
    absl::flat_hash_set<absl::string_view> same_for_any_share;
    for (const Var& var : block.vars) {
      if (model.map.loss_reduction == LossReduction::kSum && var.is_tensor() &&
          !ElementCount(var.shape())) {
        same_for_any_share.insert(var.name);
      }
    }
    for (const Op& op : block.ops) {
      const BatchUse use = BatchUseOf(op);
      if (use == BatchUse::kNone) continue;
      if (use == BatchUse::kClipsError && same_for_any_share.contains(op.Input("X"))) continue;
      if (seen.emplace(op.type, use).second) ops.push_back(&op);
    }
  }
  return ops;
}

std::string BatchDependenceText(const Op& op) {
  return absl::StrCat(
      "op ", Quote(op.type), BatchUseOf(op) == BatchUse::kClipsError ? " in the backward pass" : "",
      " sees each trainer's share of the batch, so several trainers will not equal one process");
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
  for (const Op* op : BatchDependentOps(model)) warnings.push_back(BatchDependenceText(*op));
  return warnings;
}

std::string RateThatTrainersMustSet(const Model& model) {
  const std::vector<OutsideRate> rates = OutsideRates(model);
  const auto found = std::ranges::find_if(rates, &OutsideRate::must_be_set);
  return found == rates.end() ? "" : found->name;
}

absl::Status CheckBatchCanBeShared(const Model& model, const TranspileOptions& options) {
  // An async trainer's batch is a whole step.
  if (options.trainers == 1 || options.mode == Mode::kAsync) return absl::OkStatus();
  for (const Op* op : BatchDependentOps(model)) {
    const auto refuse = [&](const char* remedy) {
      return BadInput(BatchDependenceText(*op), "; ", remedy, ", or use one trainer");
    };
    const BatchUse use = BatchUseOf(*op);
    if (use == BatchUse::kSharedStatistics) {
      return refuse("use batch_norm, for which each trainer has its own statistics");
    }
    if (use == BatchUse::kClipsError) {
      return refuse("give the optimizer a gradient clip in place of the error_clip");
    }
    // The sum of such terms is a mean, and whoever says so has chosen how trainers count.
    if (use == BatchUse::kDividesByCount && !options.loss_reduction) {
      return refuse("set normalize=False and take the mean");
    }
  }
  return absl::OkStatus();
}

}  // namespace blockmap
