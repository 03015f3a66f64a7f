// Every difference between Paddle's eras is decided here, and listed in docs/programs.md.
#include <array>
#include <bit>
#include <iterator>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "plan/op_traits.h"
#include "transpiler/passes/passes.h"

namespace blockmap {
namespace {

struct Beta {
  const char* attribute;
  const char* tensor;  // The slot that, if filled, overrides the attribute.
  const char* power;
  const char* power_out;
  float otherwise;
};

constexpr std::array kBetas = {Beta{"beta1", "Beta1Tensor", "Beta1Pow", "Beta1PowOut", 0.9F},
                               Beta{"beta2", "Beta2Tensor", "Beta2Pow", "Beta2PowOut", 0.999F}};

class PowerAdvancer {
 public:
  // Takes the advancing of its beta powers out of `op`, and returns the ops that do it instead.
  std::vector<Op> TakeFrom(Op& op) {
    std::vector<Op> advances;
    for (const Beta& beta : kBetas) {
      const std::string out = op.Output(beta.power_out);
      op.RemoveOutputs(beta.power_out);
      if (out.empty() || op.Input(beta.power).empty() || op.GetBool("use_global_beta_pow"))
        continue;
      Op advance{
          .type = "scale", .inputs = {{"X", {op.Input(beta.power)}}}, .outputs = {{"Out", {out}}}};
      if (const std::string& tensor = op.Input(beta.tensor); !tensor.empty()) {
        advance.type = "elementwise_mul";
        advance.SetInputs("Y", {tensor});
      } else {
        advance.attrs = {
            ScaleAttr(static_cast<float>(op.GetFloat(beta.attribute, beta.otherwise)))};
      }
      if (const std::string& skips = op.Input("SkipUpdate"); !skips.empty()) {
        advance.SetInputs("SkipUpdate", {skips});
      }
      advances.push_back(std::move(advance));
    }
    return advances;
  }

 private:
  const Attr& ScaleAttr(float scale) {
    const auto bits = std::bit_cast<uint32_t>(scale);
    if (!scales_.contains(bits)) scales_.emplace(bits, FloatAttr("scale", scale));
    return scales_.at(bits);
  }

  absl::flat_hash_map<uint32_t, Attr> scales_;
};

}  // namespace

void StateOptimizerMaths(bool paddle2_or_later, Program& update) {
  absl::flat_hash_set<absl::string_view> sparse;
  for (const OpBlock& block : update.blocks) {
    for (const Var& var : block.vars) {
      if (var.is_sparse()) sparse.insert(var.name);
    }
  }
  const Attr scale_epsilon = BoolAttr("blockmap_scale_epsilon", paddle2_or_later);
  const Attr bias_correction = BoolAttr("blockmap_bias_correction", paddle2_or_later);
  const Attr only_with_decay = BoolAttr("blockmap_adapt_only_with_decay", paddle2_or_later);
  PowerAdvancer advancer;
  for (OpBlock& block : update.blocks) {
    std::vector<Op> restated;
    for (Op& op : block.ops) {
      const bool is_adam = IsOneOf(op.type, {"adam", "adamw"});
      if (is_adam) op.SetAttr(scale_epsilon);
      if (op.type == "lamb") op.SetAttr(bias_correction);
      if (op.type == "lars_momentum") op.SetAttr(only_with_decay);
      if (op.type == "adadelta") {
        op.SetAttr(BoolAttr("blockmap_step_from_new_average", op.Input("LearningRate").empty()));
      }
      std::vector<Op> advances;
      if (is_adam || op.type == "lamb") advances = advancer.TakeFrom(op);
      const bool advances_first = is_adam && sparse.contains(op.Input("Grad")) &&
                                  !op.GetBool("blockmap_reads_powers_first");
      advances.insert(advances_first ? advances.end() : advances.begin(), std::move(op));
      std::ranges::move(advances, std::back_inserter(restated));
    }
    block.ops = std::move(restated);
  }
}

void StateLossMaths(Program& trainer) {
  constexpr int64_t kPaddle3 = 3'000'000;
  const bool paddle2_or_later = IsFromPaddle2OrLater(trainer);
  const int64_t version = trainer.header.version().version();
  for (OpBlock& block : trainer.blocks) {
    for (Op& op : block.ops) {
      // Nothing tells a build from source of 2.x from one of 3.x.
      if (version != 0 && !op.Inputs("pos_weight").empty()) {
        op.SetAttr(BoolAttr("blockmap_weighs_softplus", version >= kPaddle3));
      }
      if (op.type == "softmax_with_cross_entropy_grad" && op.GetInt("ignore_index", -100) >= 0) {
        op.SetAttr(BoolAttr("blockmap_trains_ignored_class", !paddle2_or_later));
      }
    }
  }
}

}  // namespace blockmap
