// Lowers the elementwise ops that gradient clipping, regularizers and moving averages are made of.
#include <cmath>

#include "absl/strings/numbers.h"
#include "runtime/update/lowering.h"

namespace blockmap::update {
namespace {

using kernels::Opcode;
using Value = Lowering::Value;
using Reach = Lowering::Reach;

// Selected rows count as zero elsewhere, which most functions would not leave so.
void KeepOtherRowsZero(Lowering& op, Value value) {
  if (!op.builder().by_rows(value)) return;
  op.Emit(Opcode::kMasked, {value, value, BlockBuilder::present()}, Reach::kUndo, nullptr);
}

Value Map(Lowering& op, Opcode opcode, Value x, Formula constants = nullptr) {
  const Value out = op.builder().Temporary(op.builder().by_rows(x));
  op.Emit(opcode, {out, x}, op.ReachOf(out), std::move(constants));
  KeepOtherRowsZero(op, out);
  return out;
}

Value Zip(Lowering& op, Opcode opcode, Value x, Value y, bool by_rows) {
  const Value out = op.builder().Temporary(by_rows);
  op.Emit(opcode, {out, x, y}, op.ReachOf(out), nullptr);
  KeepOtherRowsZero(op, out);
  return out;
}

Value Spread(Lowering& op, Number number, bool by_rows) {
  const Value out = op.builder().Temporary(by_rows);
  op.Emit(Opcode::kFill, {out}, op.ReachOf(out), [=] { return Constants{number()}; });
  return out;
}

void Result(Lowering& op, Value value) { op.Assign(op.op().Output("Out"), value); }

void Binary(Lowering& op, Opcode opcode) {
  const std::string& x = op.op().Input("X");
  const std::string& y = op.op().Input("Y");
  if (op.IsNumber(x) == op.IsNumber(y)) {
    const Value left = op.ValueNamed(x);
    const Value right = op.ValueNamed(y);
    const bool by_rows = op.builder().by_rows(left) && op.builder().by_rows(right);
    return Result(op, Zip(op, opcode, left, right, by_rows));
  }
  const bool number_first = op.IsNumber(x);
  const Number number = op.NumberNamed(number_first ? x : y);
  const Value array = op.ValueNamed(number_first ? y : x);
  if (opcode == Opcode::kMultiply) {
    return Result(op, Map(op, Opcode::kTimes, array, [=] { return Constants{number()}; }));
  }
  const bool by_rows = op.builder().by_rows(array);
  const Value spread = Spread(op, number, by_rows);
  Result(op,
         Zip(op, opcode, number_first ? spread : array, number_first ? array : spread, by_rows));
}

void Scale(Lowering& op) {
  const Number scale = op.Setting("scale", 1, "ScaleTensor");
  const double bias = op.op().GetFloat("bias");
  const Opcode opcode =
      op.op().GetBool("bias_after_scale", true) ? Opcode::kScaleThenShift : Opcode::kShiftThenScale;
  Result(op, Map(op, opcode, op.Input("X"), [=] { return Constants{scale(), bias}; }));
}

void Clip(Lowering& op) {
  const Number low = op.Setting("min", -HUGE_VAL, "Min");
  const Number high = op.Setting("max", HUGE_VAL, "Max");
  Result(op, Map(op, Opcode::kClip, op.Input("X"), [=] { return Constants{low(), high()}; }));
}

void ClipByNorm(Lowering& op) {
  const Number squared = op.Scalar("SquaredNorm");
  const double max_norm = op.op().GetFloat("max_norm");
  Result(op, Map(op, Opcode::kTimes, op.Input("X"), [=] {
           const double norm = std::sqrt(squared());
           return Constants{norm > max_norm ? max_norm / norm : 1};
         }));
}

void Power(Lowering& op) {
  const Value x = op.Input("X");
  const bool by_rows = op.builder().by_rows(x);
  const Value exponent = Spread(op, op.Setting("factor", 1, "FactorTensor"), by_rows);
  Result(op, Zip(op, Opcode::kPow, x, exponent, by_rows));
}

void Sum(Lowering& op) {
  const std::span<const std::string> terms = op.op().Inputs("X");
  Value sum = op.Input("X");
  for (size_t i = 1; i < terms.size(); ++i) {
    const Value term = op.ValueNamed(terms[i]);
    sum = Zip(op, Opcode::kAdd, sum, term, op.builder().by_rows(sum) && op.builder().by_rows(term));
  }
  Result(op, sum);
}

void Fill(Lowering& op) {
  Number value = op.Setting("value", 0, "ValueTensor");
  const std::string exact = op.op().GetString("str_value");
  if (!exact.empty() && !absl::SimpleAtod(exact, &value.fixed)) op.Refuse("its value is no number");
  Result(op, Spread(op, value, false));
}

}  // namespace

void AddElementOps(LoweringTable& table) {
  using Named = std::initializer_list<std::pair<const char*, Opcode>>;
  const Named unary = {
      {"abs", Opcode::kAbs},     {"ceil", Opcode::kCeil},       {"cos", Opcode::kCos},
      {"exp", Opcode::kExp},     {"floor", Opcode::kFloor},     {"log", Opcode::kLog},
      {"relu", Opcode::kRelu},   {"round", Opcode::kRound},     {"reciprocal", Opcode::kReciprocal},
      {"rsqrt", Opcode::kRsqrt}, {"sigmoid", Opcode::kSigmoid}, {"sign", Opcode::kSign},
      {"sin", Opcode::kSin},     {"sqrt", Opcode::kSqrt},       {"square", Opcode::kSquare},
      {"tanh", Opcode::kTanh}};
  for (const auto& each : unary) {
    table[each.first] = [opcode = each.second](Lowering& op) {
      Result(op, Map(op, opcode, op.Input("X")));
    };
  }
  const Named binary = {{"elementwise_add", Opcode::kAdd}, {"elementwise_sub", Opcode::kSubtract},
                        {"elementwise_max", Opcode::kMax}, {"elementwise_mul", Opcode::kMultiply},
                        {"elementwise_min", Opcode::kMin}, {"elementwise_div", Opcode::kDivide},
                        {"elementwise_pow", Opcode::kPow}};
  for (const auto& each : binary) {
    table[each.first] = [opcode = each.second](Lowering& op) { Binary(op, opcode); };
  }
  // Each row is held once and every value has the block's type, so these change nothing.
  for (const char* type :
       {"assign", "cast", "merge_selected_rows", "get_tensor_from_selected_rows"}) {
    table[type] = [](Lowering& op) { Result(op, op.Input("X")); };
  }
  table.insert({{"scale", Scale},
                {"clip", Clip},
                {"clip_by_norm", ClipByNorm},
                {"pow", Power},
                {"sum", Sum},
                {"fill_constant", Fill},
                {"fill_any_like", Fill},
                {"fill_zeros_like", Fill}});
}

}  // namespace blockmap::update
