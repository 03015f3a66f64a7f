// Paddle's optimizer ops: their slots, their attributes, and which rows a sparse gradient moves.
#include <cmath>

#include "base/status.h"
#include "plan/plan.h"
#include "runtime/update/lowering.h"

namespace blockmap::update {
namespace {

using kernels::Opcode;
using Value = Lowering::Value;
using Reach = Lowering::Reach;

// A tensor that the op updates in place.
Value State(Lowering& op, absl::string_view slot, absl::string_view out_slot = "") {
  const std::string out = out_slot.empty() ? absl::StrCat(slot, "Out") : std::string(out_slot);
  const Value value = op.Input(slot);
  if (op.op().Output(out) != op.op().Input(slot) || !op.builder().is_stored(value)) {
    op.Refuse(absl::StrCat("its ", slot, " is not a persistable that it updates in place"));
  }
  return value;
}

// For a step that leaves alone the rows that a sparse gradient lacks. Its second operand is the
// gradient, and it writes the others.
void EmitForSentRows(Lowering& op, Opcode opcode, std::initializer_list<Value> operands,
                     Formula constants) {
  const Value gradient = operands.begin()[1];
  std::vector<std::pair<Value, Value>> saved;
  for (const Value value : operands) {
    if (value == gradient || !op.builder().by_rows(gradient)) continue;
    saved.emplace_back(value, op.builder().Temporary(false));
    op.Emit(Opcode::kCopy, {saved.back().second, value}, Reach::kUndo, nullptr);
  }
  op.Emit(opcode, operands, op.ReachOf(gradient), std::move(constants));
  for (const auto& [value, before] : saved) {
    op.Emit(Opcode::kRestore, {value, before, BlockBuilder::present()}, Reach::kUndo, nullptr);
  }
}

void Sgd(Lowering& op) {
  const Number rate = op.Rate();
  const Value gradient = op.Input("Grad");
  op.Emit(Opcode::kSgd, {State(op, "Param"), gradient}, op.ReachOf(gradient),
          [=] { return Constants{rate()}; });
}

Value RescaledGradient(Lowering& op) {
  // Paddle applies this factor on a GPU and ignores it on a CPU.
  if (op.op().GetFloat("rescale_grad", 1) != 1) op.Refuse("its rescale_grad is not 1");
  return op.Input("Grad");
}

void Momentum(Lowering& op) {
  const Number rate = op.Rate();
  const double momentum = op.op().GetFloat("mu");
  const Value parameter = State(op, "Param");
  Value gradient = RescaledGradient(op);
  if (op.op().GetString("regularization_method") == "l2_decay") {
    const Value decayed = op.builder().Temporary(false);
    op.Emit(Opcode::kAddDecay, {decayed, gradient, parameter}, Reach::kAllRows,
            [decay = op.op().GetFloat("regularization_coeff")] { return Constants{decay}; });
    gradient = decayed;
  }
  op.Emit(op.op().GetBool("use_nesterov") ? Opcode::kNesterov : Opcode::kMomentum,
          {parameter, gradient, State(op, "Velocity")}, Reach::kAllRows, [=] {
            return Constants{rate(), momentum};
          });
}

void Lars(Lowering& op) {
  const Number rate = op.Rate();
  const Number parameter_squares = op.Scalar("ParamSquaredNorm");
  const Number gradient_squares = op.Scalar("GradSquaredNorm");
  const proto::AttrDesc* decays = op.op().FindAttr("lars_weight_decay");
  const double decay = decays != nullptr && decays->floats_size() > 0
                           ? decays->floats(0)
                           : op.op().GetFloat("lars_weight_decay", 0.0005F);
  const bool adapts = decay > 0 || !op.op().GetBool("blockmap_adapt_only_with_decay");
  const double trust = op.op().GetFloat("lars_coeff", 0.001F);
  const double epsilon = op.op().GetFloat("epsilon");
  const double momentum = op.op().GetFloat("mu");
  op.Emit(Opcode::kLars, {State(op, "Param"), RescaledGradient(op), State(op, "Velocity")},
          Reach::kAllRows, [=] {
            const double p = std::sqrt(parameter_squares());
            const double g = std::sqrt(gradient_squares());
            const double ratio =
                adapts && p > 0 && g > 0 ? trust * p / (g + decay * p + epsilon) : 1;
            return Constants{rate() * ratio, momentum, decay};
          });
}

struct AdamSettings {
  explicit AdamSettings(Lowering& op, double usual_epsilon = 1e-8F)
      : beta1(op.Setting("beta1", 0.9F, "Beta1Tensor")),
        beta2(op.Setting("beta2", 0.999F, "Beta2Tensor")),
        epsilon(op.Setting("epsilon", usual_epsilon, "EpsilonTensor")) {}

  Number beta1;
  Number beta2;
  Number epsilon;
};

// A step with SkipUpdate set has the constants `idle`, with which it changes nothing.
Formula UnlessSkipped(Lowering& op, Constants idle, Formula constants) {
  if (op.op().Input("SkipUpdate").empty()) return constants;
  return [=, skips = op.Scalar("SkipUpdate")] { return skips() != 0 ? idle : constants(); };
}

void Adam(Lowering& op) {
  const Number rate = op.Rate();
  const double rate_ratio = op.op().GetFloat("lr_ratio", 1);
  const Value p = State(op, "Param");
  if (op.op().type == "adamw" && op.op().GetBool("with_decay")) {
    const double decay = op.op().GetFloat("coeff", 0.01F);
    op.Emit(Opcode::kAddDecay, {p, p, p}, Reach::kAllRows,
            UnlessSkipped(op, {0}, [=] { return Constants{-rate() * rate_ratio * decay}; }));
  }
  const Formula stepping = [=, is = AdamSettings(op), power1 = op.Scalar("Beta1Pow"),
                            power2 = op.Scalar("Beta2Pow"),
                            scales_epsilon = op.op().GetBool("blockmap_scale_epsilon")] {
    const double root = std::sqrt(1 - power2());
    return Constants{rate() * rate_ratio * root / (1 - power1()), is.beta1(),   is.beta2(),
                     is.epsilon() * (scales_epsilon ? root : 1),  is.epsilon(), 1 - is.beta2()};
  };
  const Formula constants = UnlessSkipped(op, {0, 1, 1, 1, 1, 0}, stepping);
  const Value g = op.Input("Grad");
  const Value m = State(op, "Moment1");
  const Value v = State(op, "Moment2");
  const Value present = BlockBuilder::present();
  const bool moves_other_rows = op.builder().by_rows(g) && !op.op().GetBool("lazy_mode");
  if (!op.op().GetBool("amsgrad")) {
    return moves_other_rows
               ? op.Emit(Opcode::kAdamAllRows, {p, g, m, v, present}, Reach::kAllRows, constants)
               : EmitForSentRows(op, Opcode::kAdam, {p, g, m, v}, constants);
  }
  const Value max_moment = State(op, "Moment2Max");
  return moves_other_rows
             ? op.Emit(Opcode::kAmsgradAllRows, {p, g, m, v, max_moment, present}, Reach::kAllRows,
                       constants)
             : EmitForSentRows(op, Opcode::kAmsgrad, {p, g, m, v, max_moment}, constants);
}

void LambDirection(Lowering& op) {
  const bool corrects = op.op().GetBool("blockmap_bias_correction");
  const Number power1 = corrects ? op.Scalar("Beta1Pow") : Number{};
  const Number power2 = corrects ? op.Scalar("Beta2Pow") : Number{};
  const Value direction = op.builder().Temporary(false);
  const Formula stepping = [=, is = AdamSettings(op, 1e-6F),
                            decay = op.op().GetFloat("weight_decay")] {
    return Constants{decay, is.beta1(), is.beta2(), is.epsilon(), 1 - power1(), 1 - power2()};
  };
  op.Emit(Opcode::kLambDirection,
          {direction, op.Input("X"), op.Input("Grad"), State(op, "Moment1"), State(op, "Moment2")},
          Reach::kAllRows, UnlessSkipped(op, {0, 1, 1, 1, 1, 1}, stepping));
  op.Assign(op.op().Output("Direction"), direction);
}

void LambApply(Lowering& op) {
  const Number rate = op.Rate();
  const bool adapts = !op.op().Input("GradSquaredNorm").empty();
  const Number parameter_squares = adapts ? op.Scalar("ParamSquaredNorm") : Number{};
  const Number direction_squares = adapts ? op.Scalar("GradSquaredNorm") : Number{};
  op.Emit(Opcode::kSgd, {State(op, "Param"), op.Input("Grad")}, Reach::kAllRows,
          UnlessSkipped(op, {0}, [=] {
            const double p = std::sqrt(parameter_squares());
            const double d = std::sqrt(direction_squares());
            return Constants{rate() * (p > 0 && d > 0 ? p / d : 1)};
          }));
}

void Adamax(Lowering& op) {
  op.Emit(Opcode::kAdamax,
          {State(op, "Param"), op.Input("Grad"), State(op, "Moment"), State(op, "InfNorm")},
          Reach::kAllRows,
          [rate = op.Rate(), is = AdamSettings(op), power = op.Scalar("Beta1Pow")] {
            return Constants{rate() / (1 - power()), is.beta1(), is.beta2(), is.epsilon()};
          });
}

std::pair<Value, Value> UpdatedMoments(Lowering& op, const AdamSettings& is) {
  const Value m = State(op, "Moment1");
  const Value v = State(op, "Moment2");
  op.Emit(Opcode::kMoments, {op.Input("Grad"), m, v}, Reach::kAllRows, [=] {
    return Constants{is.beta1(), is.beta2()};
  });
  return {m, v};
}

void Nadam(Lowering& op) {
  constexpr double kBase = 0.96;
  const AdamSettings is(op);
  const auto [m, v] = UpdatedMoments(op, is);
  const Value direction = op.builder().Temporary(false);
  op.Emit(Opcode::kNadamDirection,
          {direction, op.Input("Grad"), m, State(op, "MomentumDecayPow"), State(op, "MuProduct")},
          Reach::kAllRows, [=, decay = op.op().GetFloat("momentum_decay", 0.004F)] {
            return Constants{is.beta1(), decay, kBase, std::pow(kBase, decay)};
          });
  op.Emit(Opcode::kNadamApply, {State(op, "Param"), direction, v, State(op, "Beta2Pow")},
          Reach::kAllRows, [=, rate = op.Rate()] {
            return Constants{rate(), is.beta2(), is.epsilon()};
          });
}

void Radam(Lowering& op) {
  const AdamSettings is(op);
  const auto [m, v] = UpdatedMoments(op, is);
  op.Emit(
      Opcode::kRadam,
      {State(op, "Param"), m, v, State(op, "Beta1Pow"), State(op, "Beta2Pow"), State(op, "Rho")},
      Reach::kAllRows, [=, rate = op.Rate()] {
        return Constants{rate(), is.beta1(), is.beta2(), is.epsilon()};
      });
}

void Rprop(Lowering& op) {
  std::vector<double> numbers;
  for (const char* name : {"rate_range", "etas"}) {
    const proto::AttrDesc* pair = op.op().FindAttr(name);
    if (pair == nullptr) continue;
    numbers.insert(numbers.end(), pair->floats().begin(), pair->floats().end());
    numbers.insert(numbers.end(), pair->float64s().begin(), pair->float64s().end());
  }
  if (numbers.size() != 4) return op.Refuse("its range of rates and its etas are not constants");
  op.Emit(Opcode::kRprop,
          {State(op, "Param"), op.Input("Grad"), State(op, "Prev"), State(op, "Rates")},
          Reach::kAllRows, [=] {
            return Constants{numbers[0], numbers[1], numbers[2], numbers[3]};
          });
}

// A row has one sum, of the means of its squared gradients.
void RowWiseAdagrad(Lowering& op, Number rate, double epsilon) {
  const Value gradient = op.Input("Grad");
  const Value sum = State(op, "Moment");
  const Value step = op.builder().Temporary(true);
  const auto emit = [&](Opcode opcode, std::initializer_list<Value> operands, Formula constants) {
    op.Emit(opcode, operands, op.ReachOf(gradient), std::move(constants));
  };
  emit(Opcode::kSquare, {step, gradient}, nullptr);
  emit(Opcode::kRowMean, {step}, nullptr);
  emit(Opcode::kAdd, {sum, sum, step}, nullptr);
  emit(Opcode::kSqrt, {step, sum}, nullptr);
  emit(Opcode::kScaleThenShift, {step, step}, [=] { return Constants{1, epsilon}; });
  emit(Opcode::kDivide, {step, gradient, step}, nullptr);
  emit(Opcode::kSgd, {State(op, "Param"), step}, [=] { return Constants{rate()}; });
}

void Adagrad(Lowering& op) {
  const Number rate = op.Rate();
  const double epsilon = op.op().GetFloat("epsilon", 1e-6F);
  if (op.op().GetBool(kRowWiseAttribute)) return RowWiseAdagrad(op, rate, epsilon);
  const bool decays = op.op().type == "decayed_adagrad";
  const double decay = op.op().GetFloat("decay", 0.95F);
  const Formula constants = [=] {
    return Constants{rate(), epsilon, decays ? decay : 1, decays ? 1 - decay : 1};
  };
  const auto operands = {State(op, "Param"), op.Input("Grad"), State(op, "Moment")};
  return decays ? op.Emit(Opcode::kAdagrad, operands, Reach::kAllRows, constants)
                : EmitForSentRows(op, Opcode::kAdagrad, operands, constants);
}

void Adadelta(Lowering& op) {
  const Number rate = op.op().Input("LearningRate").empty() ? Number{1} : op.Rate();
  const double rho = op.op().GetFloat("rho", 0.95F);
  const double epsilon = op.op().GetFloat("epsilon", 1e-6F);
  op.Emit(op.op().GetBool("blockmap_step_from_new_average") ? Opcode::kAdadeltaFromNewAverage
                                                            : Opcode::kAdadelta,
          {State(op, "Param"), op.Input("Grad"), State(op, "AvgSquaredGrad"),
           State(op, "AvgSquaredUpdate")},
          Reach::kAllRows, [=] {
            return Constants{rate(), rho, epsilon};
          });
}

void Rmsprop(Lowering& op) {
  const Formula constants = [rate = op.Rate(), decay = op.op().GetFloat("decay", 0.9F),
                             epsilon = op.op().GetFloat("epsilon", 1e-10F),
                             momentum = op.op().GetFloat("momentum")] {
    return Constants{rate(), decay, epsilon, momentum};
  };
  const Value p = State(op, "Param");
  const Value g = op.Input("Grad");
  const Value squares = State(op, "MeanSquare");
  const Value velocity = State(op, "Moment");
  return op.op().GetBool("centered")
             ? op.Emit(Opcode::kCenteredRmsprop, {p, g, squares, velocity, State(op, "MeanGrad")},
                       Reach::kAllRows, constants)
             : op.Emit(Opcode::kRmsprop, {p, g, squares, velocity}, Reach::kAllRows, constants);
}

void Ftrl(Lowering& op) {
  const double power = -op.op().GetFloat("lr_power", -0.5);
  EmitForSentRows(
      op, power == 0.5 ? Opcode::kFtrl : Opcode::kFtrlOfAnyPower,
      {State(op, "Param"), op.Input("Grad"), State(op, "SquaredAccumulator", "SquaredAccumOut"),
       State(op, "LinearAccumulator", "LinearAccumOut")},
      [=, rate = op.Rate(), l1 = op.op().GetFloat("l1"), l2 = op.op().GetFloat("l2")] {
        return Constants{rate(), l1, l2, power};
      });
}

}  // namespace

void AddOptimizers(LoweringTable& table) {
  const LoweringTable optimizers = {{"sgd", Sgd},
                                    {"momentum", Momentum},
                                    {"lars_momentum", Lars},
                                    {"adam", Adam},
                                    {"adamw", Adam},
                                    {kLambDirectionOp, LambDirection},
                                    {kLambApplyOp, LambApply},
                                    {"adamax", Adamax},
                                    {"nadam", Nadam},
                                    {"radam", Radam},
                                    {"rprop", Rprop},
                                    {"adagrad", Adagrad},
                                    {"decayed_adagrad", Adagrad},
                                    {"adadelta", Adadelta},
                                    {"rmsprop", Rmsprop},
                                    {"ftrl", Ftrl}};
  for (const auto& each : optimizers) {
    table[each.first] = [lower = each.second](Lowering& op) {
      if (!op.op().Input("MasterParam").empty()) op.Refuse("it has a MasterParam");
      lower(op);
    };
  }
}

}  // namespace blockmap::update
