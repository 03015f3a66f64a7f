#include "plan/pir/signatures.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace blockmap::pir {
namespace {

using Signatures = absl::flat_hash_map<std::string, Signature>;

auto Words(absl::string_view text) { return absl::StrSplit(text, ' ', absl::SkipEmpty()); }

class SignatureTable {
 public:
  // `names` are PIR's, each followed by `=TYPE` if a ProgramDesc has another. An operand is `SLOT`
  // or `SLOT=ATTRIBUTE`, and a renamed attribute is `PIR'S=OTHER`.
  void Add(absl::string_view names, absl::string_view operands, absl::string_view results,
           absl::string_view renamed = "") {
    Signature signature = {.results = Words(results)};
    for (const absl::string_view each : Words(operands)) {
      const std::pair<std::string, std::string> parts = absl::StrSplit(each, '=');
      signature.operands.push_back({parts.first, parts.second});
    }
    for (const absl::string_view each : Words(renamed)) {
      signature.renamed_attributes.push_back(absl::StrSplit(each, '='));
    }
    for (const absl::string_view each : Words(names)) {
      const std::pair<std::string, std::string> parts = absl::StrSplit(each, '=');
      signature.type = parts.second.empty() ? parts.first : parts.second;
      signatures[parts.first] = signature;
    }
  }

  Signatures signatures;
};

void AddOptimizerSignatures(SignatureTable& table) {
  table.Add("sgd", "Param LearningRate Grad MasterParam", "ParamOut MasterParamOut");
  table.Add("momentum merged_momentum lars_momentum",
            "Param Grad Velocity LearningRate MasterParam", "ParamOut VelocityOut MasterParamOut");
  const absl::string_view adam_results =
      "ParamOut Moment1Out Moment2Out Moment2MaxOut Beta1PowOut Beta2PowOut MasterParamOut";
  table.Add("adam adamw",
            "Param Grad LearningRate Moment1 Moment2 Moment2Max Beta1Pow Beta2Pow MasterParam "
            "SkipUpdate Beta1Tensor=beta1 Beta2Tensor=beta2 EpsilonTensor=epsilon",
            adam_results);
  table.Add("merged_adam",
            "Param Grad LearningRate Moment1 Moment2 Moment2Max Beta1Pow Beta2Pow MasterParam "
            "Beta1Tensor=beta1 Beta2Tensor=beta2 EpsilonTensor=epsilon",
            adam_results);
  table.Add("adagrad", "Param Grad Moment LearningRate MasterParam",
            "ParamOut MomentOut MasterParamOut");
  table.Add("rmsprop", "Param MeanSquare Grad Moment LearningRate MeanGrad MasterParam",
            "ParamOut MomentOut MeanSquareOut MeanGradOut MasterParamOut");
  table.Add("adadelta", "Param Grad AvgSquaredGrad AvgSquaredUpdate LearningRate MasterParam",
            "ParamOut AvgSquaredGradOut AvgSquaredUpdateOut MasterParamOut");
  table.Add("adamax", "Param Grad LearningRate Moment InfNorm Beta1Pow MasterParam",
            "ParamOut MomentOut InfNormOut MasterParamOut");
  table.Add("lamb",
            "Param Grad LearningRate Moment1 Moment2 Beta1Pow Beta2Pow MasterParam SkipUpdate",
            "ParamOut Moment1Out Moment2Out Beta1PowOut Beta2PowOut MasterParamOut");
  table.Add("nadam",
            "Param Grad LearningRate MomentumDecayPow Beta2Pow MuProduct Moment1 Moment2 "
            "MasterParam",
            "ParamOut MomentumDecayPowOut Beta2PowOut MuProductOut Moment1Out Moment2Out "
            "MasterParamOut");
  table.Add("radam", "Param Grad LearningRate Beta1Pow Beta2Pow Rho Moment1 Moment2 MasterParam",
            "ParamOut Beta1PowOut Beta2PowOut RhoOut Moment1Out Moment2Out MasterParamOut");
  table.Add("rprop", "Param Grad Prev Rates MasterParam RateRange=rate_range Etas=etas",
            "ParamOut PrevOut RatesOut MasterParamOut");
  table.Add("asgd", "Param Grad LearningRate D Y N MasterParam",
            "ParamOut DOut YOut MasterParamOut");
}

Signatures MakeSignatures() {
  SignatureTable table;
  AddOptimizerSignatures(table);

  table.Add("full=fill_constant assign_value truncated_gaussian_random", "Out", "Out");
  table.Add("full_like=fill_any_like", "X ValueTensor=value", "Out");
  table.Add("uniform=uniform_random", "ShapeTensor=shape Min=min Max=max", "Out");
  table.Add("gaussian=gaussian_random", "ShapeTensor=shape", "Out");

  table.Add(
      "abs assign ceil clip_by_norm cos exp floor increment log logical_not reciprocal relu rsqrt "
      "share_data=assign sigmoid sign sin sqrt square squared_l2_norm tanh add_n=sum",
      "X", "Out", "value=step");
  table.Add(
      "add=elementwise_add subtract=elementwise_sub multiply=elementwise_mul "
      "divide=elementwise_div maximum=elementwise_max minimum=elementwise_min elementwise_pow "
      "remainder=elementwise_mod equal not_equal less_than "
      "less_equal greater_than greater_equal logical_and logical_or logical_xor",
      "X Y", "Out");
  table.Add("assign_out=assign", "X Out", "Out");
  table.Add("scale", "X ScaleTensor=scale", "Out");
  table.Add("pow", "X", "Out", "y=factor");
  table.Add("cast", "X", "Out", "dtype=out_dtype");
  table.Add("clip", "X Min=min Max=max", "Out");
  table.Add("sum=reduce_sum mean=reduce_mean", "X AxisTensor=dim", "Out",
            "keepdim=keep_dim dtype=out_dtype");
  table.Add("mean_all=mean", "X", "Out");
  table.Add("reshape=reshape2", "X Shape=shape", "Out");
  table.Add("squeeze=squeeze2 unsqueeze=unsqueeze2", "X AxesTensor=axes", "Out");
  table.Add("concat", "X AxisTensor=axis", "Out");
  table.Add("stack", "X", "Y");

  // Only trainers run these, but the analysis must know them.
  table.Add("embedding=lookup_table_v2", "Ids W", "Out", "sparse=is_sparse");
  table.Add("embedding_grad=lookup_table_v2_grad", "Ids W Out@GRAD", "W@GRAD");
  table.Add("batch_norm sync_batch_norm", "X Mean Variance Scale Bias",
            "Y MeanOut VarianceOut SavedMean SavedVariance ReserveSpace");
  table.Add("sigmoid_cross_entropy_with_logits", "X Label pos_weight", "Out");
  table.Add("check_finite_and_unscale", "X Scale", "Out FoundInfinite");
  table.Add("update_loss_scaling",
            "X FoundInfinite PrevLossScaling InGoodSteps InBadSteps StopUpdate=stop_update",
            "Out LossScaling OutGoodSteps OutBadSteps");
  return std::move(table.signatures);
}

}  // namespace

const Signature* FindSignature(absl::string_view name) {
  static const Signatures kSignatures = MakeSignatures();
  if (!absl::ConsumePrefix(&name, kPaddleDialect)) return nullptr;
  const auto found = kSignatures.find(absl::StripSuffix(name, "_"));
  return found == kSignatures.end() ? nullptr : &found->second;
}

bool IsOptimizerNamed(absl::string_view name) {
  const Signature* signature = FindSignature(name);
  return signature != nullptr && signature->operands.front().slot == "Param";
}

std::optional<size_t> OperandChangedInPlace(absl::string_view name, size_t result) {
  if (!absl::EndsWith(name, "_")) return std::nullopt;
  const Signature* signature = FindSignature(name);
  if (signature != nullptr && result < signature->results.size()) {
    const absl::string_view slot = signature->results[result];
    for (size_t index = 0; index < signature->operands.size(); ++index) {
      const std::string& given = signature->operands[index].slot;
      if (given == slot || given == absl::StripSuffix(slot, "Out")) return index;
    }
    if (slot != "Out") return std::nullopt;
  }
  return result == 0 ? std::optional<size_t>(0) : std::nullopt;
}

}  // namespace blockmap::pir
