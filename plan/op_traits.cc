#include "plan/op_traits.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_split.h"
#include "plan/plan.h"

namespace blockmap {
namespace {

absl::flat_hash_map<absl::string_view, OpAction> ActionTable() {
  absl::flat_hash_map<absl::string_view, OpAction> table;
  const auto add = [&](OpAction action, absl::string_view types) {
    for (const absl::string_view type : absl::StrSplit(types, ' ')) table[type] = action;
  };
  add(OpAction::kPerElement,
      "adadelta adagrad adam adamax adamw decayed_adagrad ftrl momentum proximal_adagrad "
      "nadam proximal_gd radam rmsprop rprop sgd average_accumulates "
      "abs assign cast ceil clip cos exp fill_any_like fill_zeros_like floor log pow reciprocal "
      "relu round rsqrt scale sigmoid sign sin sqrt square sum tanh "
      "elementwise_add elementwise_div elementwise_max elementwise_min elementwise_mul "
      "elementwise_pow elementwise_sub "
      // A pserver holds each row of a sparse gradient once, so these two change nothing there.
      "merge_selected_rows get_tensor_from_selected_rows");
  add(OpAction::kPerElement, kLambDirectionOp);
  add(OpAction::kPerElement, kLambApplyOp);
  add(OpAction::kFill, "fill_constant assign_value");
  add(OpAction::kRandomFill, "uniform_random gaussian_random truncated_gaussian_random");
  add(OpAction::kReduces, "reduce_sum squared_l2_norm clip_by_norm lamb lars_momentum");
  add(OpAction::kReduces, kReduceOp);
  return table;
}

constexpr int64_t kBackwardBit = 1;
constexpr int64_t kOptimizeBit = 2;
constexpr int64_t kScheduleBit = 16;
constexpr int64_t kLossBit = 256;
constexpr int64_t kScheduleBeforeBits = 5;  // Up to Paddle 1.0 the rarer roles were plain numbers.

}  // namespace

OpAction ActionOf(const Op& op) {
  static const auto kTable = ActionTable();
  const auto found = kTable.find(op.type);
  if (found == kTable.end() || !op.SubBlocks().empty()) return OpAction::kUnknown;
  const OpAction action = found->second;
  if (action == OpAction::kReduces) {
    const bool norms_given =
        !op.Input("SquaredNorm").empty() || !op.Input("GradSquaredNorm").empty();
    return norms_given ? OpAction::kPerElement : action;
  }
  if (action == OpAction::kPerElement) return action;
  const bool shape_is_computed =
      !op.Input("ShapeTensor").empty() || !op.Input("ShapeTensorList").empty();
  return shape_is_computed || op.GetInt("diag_num") != 0 ? OpAction::kUnknown : action;
}

bool IsOptimizer(const Op& op) { return !op.Inputs("Param").empty() && !op.Inputs("Grad").empty(); }

bool IsPserverTransfer(const Op& op) {
  return IsOneOf(op.type, {kReceiveOp, kReceiveScalarsOp, kServeOp, kTotalsOp});
}

bool IsLookup(const Op& op) { return IsOneOf(op.type, {"lookup_table", "lookup_table_v2"}); }

bool IsLookupGradient(const Op& op) {
  return IsOneOf(op.type, {"lookup_table_grad", "lookup_table_v2_grad"});
}

Role RoleOf(const Op& op) {
  const int64_t role = op.GetInt("op_role", -1);
  if (role < 0) return Role::kAbsent;
  if (role == kScheduleBeforeBits || (role & (kOptimizeBit | kScheduleBit)) != 0) {
    return Role::kUpdate;
  }
  return (role & kBackwardBit) != 0 ? Role::kBackward : Role::kForward;
}

bool HasLossRole(const Op& op) { return (op.GetInt("op_role") & kLossBit) != 0; }

Attr BackwardRole(bool is_of_loss) {
  return IntAttr("op_role", kBackwardBit | (is_of_loss ? kLossBit : 0));
}

bool IsFromPaddle2OrLater(const Program& program) {
  constexpr int64_t kPaddle2 = 2'000'000;
  if (const int64_t version = program.header.version().version(); version != 0) {
    return version >= kPaddle2;
  }
  // A build from source says 0, as Paddle 1.5 did, but has fields that came with 2.x.
  const auto is_marked = [](const Var& var) { return var.desc->has_stop_gradient(); };
  const auto is_new = [](const Op& op) { return op.FindAttr("multi_precision") != nullptr; };
  return program.header.has_op_version_map() ||
         std::ranges::any_of(program.top().vars, is_marked) ||
         std::ranges::any_of(program.top().ops, is_new);
}

}  // namespace blockmap
