#include "plan/pserver_ops.h"

#include "absl/strings/str_split.h"

namespace blockmap {
namespace {

OpTypes WithCommonOps(absl::string_view others) {
  OpTypes types = absl::StrSplit(
      "abs assign cast ceil clip clip_by_norm cos elementwise_add elementwise_div elementwise_max "
      "elementwise_min elementwise_mul elementwise_pow elementwise_sub exp fill_any_like "
      "fill_constant fill_zeros_like floor get_tensor_from_selected_rows log merge_selected_rows "
      "pow reciprocal relu rsqrt scale sigmoid sign sin sqrt square sum tanh",
      ' ');
  for (const absl::string_view type : absl::StrSplit(others, ' ')) types.insert(type);
  return types;
}

}  // namespace

const OpTypes& OpsOnBlocks() {
  static const OpTypes kTypes = WithCommonOps(
      "adadelta adagrad adam adamax adamw blockmap_lamb_apply blockmap_lamb_direction "
      "decayed_adagrad ftrl lars_momentum momentum nadam radam rmsprop round rprop sgd");
  return kTypes;
}

const OpTypes& OpsOnWholeTensors() {
  static const OpTypes kTypes = WithCommonOps(
      "accuracy arg_max assign_value bce_loss blockmap_reduce concat conditional_block "
      "cross_entropy cross_entropy2 dropout elementwise_mod equal flatten2 "
      "flatten_contiguous_range gaussian_random gelu greater_equal greater_than increment "
      "leaky_relu less_equal less_than log_loss log_softmax logical_and logical_not logical_or "
      "logical_xor lookup_table lookup_table_v2 matmul matmul_v2 mean mul not_equal reduce_mean "
      "reduce_sum reshape reshape2 select_input shape sigmoid_cross_entropy_with_logits slice "
      "softmax softmax_with_cross_entropy split squared_l2_norm squeeze2 stack top_k top_k_v2 "
      "transpose2 truncated_gaussian_random uniform_random unsqueeze2");
  return kTypes;
}

}  // namespace blockmap
