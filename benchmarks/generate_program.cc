// Writes a chain of fully connected layers with a mean loss and Adam, as Paddle 1.8.5 would but
// without call stacks. Paddle itself is far too slow for 100,000 parameters.
#include <algorithm>
#include <cmath>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/status.h"
#include "plan/codec/codec.h"
#include "plan/program/program.h"

namespace blockmap {
namespace {

constexpr int64_t kWidth = 256;
constexpr int64_t kPaddleVersion = 1'008'005;
constexpr int kMaxParameters = 500'000;  // The main program stays under protobuf's 2 GiB.
constexpr float kBeta1 = 0.9F;
constexpr float kBeta2 = 0.999F;
constexpr const char* kInput = "x";
constexpr const char* kLoss = "mean_0.tmp_0";
constexpr const char* kRate = "learning_rate_0";

enum Role { kForward = 0, kBackward = 1, kOptimize = 2, kLossRole = 256 };

std::string Grad(const std::string& name) { return name + "@GRAD"; }

// The names of one layer's variables.
struct Layer {
  explicit Layer(int index)
      : input(index == 0 ? kInput : absl::StrCat("fc_", index - 1, ".tmp_2")),
        weight(absl::StrCat("fc_", index, ".w_0")),
        bias(absl::StrCat("fc_", index, ".b_0")),
        product(absl::StrCat("fc_", index, ".tmp_0")),
        sum(absl::StrCat("fc_", index, ".tmp_1")),
        output(absl::StrCat("fc_", index, ".tmp_2")) {}

  std::string input, weight, bias, product, sum, output;
};

Attr OneFloatAttr(const char* name, float value) {
  proto::AttrDesc attr;
  attr.set_name(name);
  attr.set_type(proto::FLOATS);
  attr.add_floats(value);
  return Attr(std::move(attr));
}

// Appends an op with the attributes that Paddle gives every op.
void Append(Program& program, Op op, Role role, const std::string& parameter = "",
            const std::string& scope = "/") {
  std::vector<std::string> pair;
  if (!parameter.empty()) pair = {parameter, Grad(parameter)};
  op.attrs.insert(op.attrs.end(), {IntAttr("op_role", role), StringsAttr("op_role_var", pair),
                                   StringAttr("op_namescope", scope), StringAttr("op_device", "")});
  program.top().ops.push_back(std::move(op));
}

class Generator {
 public:
  explicit Generator(int layer_count) {
    for (Program* program : {&main_, &startup_}) {
      program->header.mutable_version()->set_version(kPaddleVersion);
      program->AddBlock(-1);
    }
    std::vector<Layer> layers;
    layers.reserve(layer_count);
    for (int index = 0; index < layer_count; ++index) layers.emplace_back(index);

    proto::VarDesc input = *activation_.desc;
    input.set_need_check_feed(true);
    main_.top().vars.push_back({kInput, Encoded(std::move(input))});
    for (const Layer& layer : layers) AddForward(layer);
    AddLoss(layers.back().output);
    std::for_each(layers.rbegin(), layers.rend(), [&](const Layer& layer) { AddBackward(layer); });

    // Paddle updates parameters in order of name, and puts each initializer before the last.
    std::ranges::sort(parameters_, {}, &Var::name);
    for (size_t index = 0; index < parameters_.size(); ++index) AddAdam(parameters_[index], index);
    AddConstant(scalar_.WithName(kRate), 0.001F);
    std::ranges::reverse(startup_.top().ops);
  }

  absl::Status Write(const std::filesystem::path& folder) const {
    std::error_code error;
    std::filesystem::create_directories(folder, error);
    if (error) return FileError("create", folder, error.value());
    RETURN_IF_ERROR(WriteFile(folder / "main.pb", SerializeProgram(main_)));
    return WriteFile(folder / "startup.pb", SerializeProgram(startup_));
  }

 private:
  void AddPersistable(const Var& var, Op initializer) {
    const Var persistable = var.WithPersistable(true);
    main_.top().vars.push_back(persistable);
    startup_.top().vars.push_back(persistable);
    initializer.SetOutputs("Out", {var.name});
    initializer.SetAttr(LongsAttr("shape", var.shape()));
    initializer.SetAttr(IntAttr("dtype", var.dtype()));
    Append(startup_, std::move(initializer), kForward);
  }

  void AddConstant(const Var& var, float value) {
    AddPersistable(var, {.type = "fill_constant",
                         .attrs = {FloatAttr("value", value), StringAttr("str_value", ""),
                                   BoolAttr("force_cpu", false)}});
  }

  void AddForward(const Layer& layer) {
    const Var weight = matrix_.WithName(layer.weight);
    const Var bias = vector_.WithName(layer.bias);
    const auto xavier_limit = static_cast<float>(std::sqrt(3.0 / kWidth));
    AddPersistable(weight,
                   {.type = "uniform_random",
                    .inputs = {{"ShapeTensor"}, {"ShapeTensorList"}},
                    .attrs = {FloatAttr("min", -xavier_limit), FloatAttr("max", xavier_limit),
                              IntAttr("seed", 0), IntAttr("diag_num", 0), IntAttr("diag_step", 0),
                              FloatAttr("diag_val", 1)}});
    AddConstant(bias, 0);
    for (const Var& parameter : {weight, bias}) {
      parameters_.push_back(parameter);
      main_.top().vars.push_back(parameter.WithName(Grad(parameter.name)));
    }
    for (const std::string& name : {layer.product, layer.sum, layer.output}) {
      main_.top().vars.push_back(activation_.WithName(name));
      main_.top().vars.push_back(activation_.WithName(Grad(name)));
    }
    Append(main_,
           {"mul", {{"X", {layer.input}}, {"Y", {layer.weight}}}, {{"Out", {layer.product}}}, mul_},
           kForward);
    Append(main_,
           {"elementwise_add",
            {{"X", {layer.product}}, {"Y", {layer.bias}}},
            {{"Out", {layer.sum}}},
            add_},
           kForward);
    Append(main_, {"relu", {{"X", {layer.sum}}}, {{"Out", {layer.output}}}, relu_}, kForward);
  }

  void AddLoss(const std::string& output) {
    main_.top().vars.push_back(scalar_.WithName(kLoss));
    main_.top().vars.push_back(scalar_.WithName(Grad(kLoss)));
    Append(main_, {"mean", {{"X", {output}}}, {{"Out", {kLoss}}}}, kLossRole);
    main_.top().ops.push_back(
        {.type = "fill_constant",
         .outputs = {{"Out", {Grad(kLoss)}}},
         .attrs = {FloatAttr("value", 1), LongsAttr("shape", scalar_.shape()),
                   IntAttr("dtype", scalar_.dtype()), BoolAttr("force_cpu", false),
                   IntAttr("op_role", kLossRole | kBackward), StringAttr("op_device", "")}});
    main_.top().ops.push_back({"mean_grad",
                               {{"Out@GRAD", {Grad(kLoss)}}, {"X", {output}}},
                               {{"X@GRAD", {Grad(output)}}},
                               {IntAttr("op_role", kBackward), StringAttr("op_device", "")}});
  }

  void AddBackward(const Layer& layer) {
    Append(main_,
           {"relu_grad",
            {{"Out", {layer.output}}, {"Out@GRAD", {Grad(layer.output)}}},
            {{"X@GRAD", {Grad(layer.sum)}}},
            relu_},
           kBackward);
    Append(main_,
           {"elementwise_add_grad",
            {{"Out@GRAD", {Grad(layer.sum)}}, {"X", {layer.product}}, {"Y", {layer.bias}}},
            {{"X@GRAD", {Grad(layer.product)}}, {"Y@GRAD", {Grad(layer.bias)}}},
            add_},
           kBackward, layer.bias);
    Slot input_gradient = {"X@GRAD"};
    if (layer.input != kInput) input_gradient.args = {Grad(layer.input)};
    Append(main_,
           {"mul_grad",
            {{"Out@GRAD", {Grad(layer.product)}}, {"X", {layer.input}}, {"Y", {layer.weight}}},
            {input_gradient, {"Y@GRAD", {Grad(layer.weight)}}},
            mul_},
           kBackward, layer.weight);
  }

  void AddAdam(const Var& parameter, size_t index) {
    Op adam = {"adam",
               {{"Beta1Tensor"},
                {"Beta2Tensor"},
                {"Grad", {Grad(parameter.name)}},
                {"LearningRate", {kRate}},
                {"Param", {parameter.name}}},
               {{"ParamOut", {parameter.name}}},
               adam_};
    const auto add_state = [&](const std::string& slot, const Var& like, const char* suffix,
                               float value) {
      const std::string name = parameter.name + suffix;
      AddConstant(like.WithName(name), value);
      if (slot.ends_with("Pow")) startup_.top().ops.back().SetAttr(StringAttr("op_device", "cpu"));
      adam.SetInputs(slot, {name});
      adam.SetOutputs(slot + "Out", {name});
    };
    add_state("Moment1", parameter, "_moment1_0", 0);
    add_state("Moment2", parameter, "_moment2_0", 0);
    add_state("Beta1Pow", scalar_, "_beta1_pow_acc_0", kBeta1);
    add_state("Beta2Pow", scalar_, "_beta2_pow_acc_0", kBeta2);
    Append(main_, std::move(adam), kOptimize, parameter.name,
           index == 0 ? "/optimizer/" : absl::StrCat("/optimizer_", index, "/"));
  }

  const Var scalar_ = TensorVar("", proto::VarType::FP32, Shape{1});
  const Var vector_ = scalar_.WithShape(Shape{kWidth});
  const Var matrix_ = scalar_.WithShape(Shape{kWidth, kWidth});
  const Var activation_ = scalar_.WithShape(Shape{-1, kWidth});

  const std::vector<Attr> mul_ = {
      IntAttr("x_num_col_dims", 1),  IntAttr("y_num_col_dims", 1),
      BoolAttr("use_mkldnn", false), BoolAttr("force_fp32_output", false),
      FloatAttr("scale_x", 1),       OneFloatAttr("scale_y", 1),
      FloatAttr("scale_out", 1)};
  const std::vector<Attr> add_ = {IntAttr("axis", 1), BoolAttr("use_mkldnn", false),
                                  StringAttr("x_data_format", ""), StringAttr("y_data_format", "")};
  const std::vector<Attr> relu_ = {BoolAttr("use_cudnn", false), BoolAttr("use_mkldnn", false)};
  const std::vector<Attr> adam_ = {FloatAttr("beta1", kBeta1), FloatAttr("beta2", kBeta2),
                                   FloatAttr("epsilon", 1e-8F), BoolAttr("lazy_mode", false),
                                   LongAttr("min_row_size_to_use_multithread", 1000)};

  Program main_;
  Program startup_;
  std::vector<Var> parameters_;
};

}  // namespace
}  // namespace blockmap

int main(int argc, char** argv) {
  int parameters = 0;
  if (argc != 3 || !absl::SimpleAtoi(argv[1], &parameters) || parameters < 2 ||
      parameters > blockmap::kMaxParameters || parameters % 2 != 0) {
    std::cerr
        << "usage: generate_program PARAMETERS FOLDER\nEach layer has a weight and a bias, so "
           "PARAMETERS is even, from 2 to "
        << blockmap::kMaxParameters << ".\n";
    return 2;
  }
  const absl::Status written = blockmap::Generator(parameters / 2).Write(argv[2]);
  if (!written.ok()) std::cerr << written.message() << '\n';
  return written.ok() ? 0 : 1;
}
