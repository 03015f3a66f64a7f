#include "tests/support/models.h"

namespace blockmap::test {
namespace {

using proto::VarType;

class Builder {
 public:
  explicit Builder(const ModelSpec& spec) : spec_(spec) {
    for (Program* program : {&programs_.main, &programs_.startup}) {
      program->header.mutable_version()->set_version(1'008'005);
      program->AddBlock(-1);
    }
  }

  ProgramPair Run() && {
    AddForwardAndBackward();
    std::string rate = Persist("learning_rate", {1}, 0.1F);
    if (spec_.scheduled) {
      const std::string step = Persist("step", {1}, 1);
      Add({"increment", {{"X", {step}}}, {{"Out", {step}}}});
      rate = Compute("elementwise_div", {{"X", {rate}}, {"Y", {step}}}, "rate", {1});
    }
    if (spec_.clip == Clip::kByGlobalNorm) AddGlobalNorm();
    for (const ParameterSpec& parameter : spec_.parameters) {
      AddOptimizer(parameter, AddClipAndDecay(parameter), rate);
    }
    return std::move(programs_);
  }

 private:
  void Add(Op op) { programs_.main.top().ops.push_back(std::move(op)); }

  std::string Declare(const std::string& name, const Shape& shape, bool sparse = false) {
    programs_.main.top().vars.push_back(TensorVar(
        name, VarType::FP32, shape, sparse ? VarType::SELECTED_ROWS : VarType::LOD_TENSOR));
    return name;
  }

  std::string Compute(const std::string& type, std::vector<Slot> inputs, const std::string& out,
                      const Shape& shape, bool sparse = false) {
    Add({type, std::move(inputs), {{"Out", {Declare(out, shape, sparse)}}}});
    return out;
  }

  std::string Persist(const std::string& name, const Shape& shape, float value) {
    const Var var = TensorVar(name, VarType::FP32, shape).WithPersistable(true);
    programs_.main.top().vars.push_back(var);
    programs_.startup.top().vars.push_back(var);
    programs_.startup.top().ops.push_back(
        {.type = value == 0 ? "uniform_random" : "fill_constant",
         .outputs = {{"Out", {name}}},
         .attrs = {LongsAttr("shape", shape), FloatAttr("value", value)}});
    return name;
  }

  void AddForwardAndBackward() {
    const Shape per_sample = {-1, 1};
    Declare("x", per_sample);
    programs_.main.top().vars.push_back(TensorVar("ids", VarType::INT64, per_sample));
    const auto inputs = [](const ParameterSpec& p) -> std::vector<Slot> {
      if (p.is_table) return {{"Ids", {"ids"}}, {"W", {p.name}}};
      return {{"X", {"x"}}, {"Y", {p.name}}};
    };
    std::vector<std::string> terms;
    for (const ParameterSpec& p : spec_.parameters) {
      Persist(p.name, p.shape, p.initial_value);
      terms.push_back(
          Compute(p.is_table ? "lookup_table" : "mul", inputs(p), p.name + ".term", per_sample));
    }
    Compute("sum", {{"X", terms}}, "cost", per_sample);
    Compute("mean", {{"X", {"cost"}}}, "loss", {1});
    Compute("fill_constant", {}, "loss@GRAD", {1});
    Add({"mean_grad",
         {{"Out@GRAD", {"loss@GRAD"}}},
         {{"X@GRAD", {Declare("cost@GRAD", {-1, 1})}}}});
    for (const ParameterSpec& p : spec_.parameters) {
      Op op = {p.is_table ? "lookup_table_grad" : "mul_grad", inputs(p)};
      op.SetInputs("Out@GRAD", {"cost@GRAD"});
      op.SetOutputs(p.is_table ? "W@GRAD" : "Y@GRAD",
                    {Declare(p.name + "@GRAD", p.shape, p.is_table)});
      Add(std::move(op));
    }
  }

  void AddGlobalNorm() {
    std::vector<std::string> squares;
    for (const ParameterSpec& p : spec_.parameters) {
      std::string gradient = p.name + "@GRAD";
      if (p.is_table) {
        gradient =
            Compute("merge_selected_rows", {{"X", {gradient}}}, p.name + ".merged", p.shape, true);
      }
      squares.push_back(Compute("squared_l2_norm", {{"X", {gradient}}}, p.name + ".square", {1}));
    }
    Compute("sum", {{"X", squares}}, "squared_norm", {1});
    Compute("rsqrt", {{"X", {"squared_norm"}}}, "factor", {1});
  }

  std::string AddClipAndDecay(const ParameterSpec& p) {
    std::string gradient = p.name + "@GRAD";
    if (spec_.clip != Clip::kNone) {
      std::vector<Slot> inputs = {{"X", {gradient}}};
      if (spec_.clip == Clip::kByGlobalNorm) inputs.push_back({"Y", {"factor"}});
      gradient = Compute(spec_.clip == Clip::kByNorm ? "clip_by_norm" : "elementwise_mul", inputs,
                         p.name + ".clipped", p.shape, p.is_table);
    }
    if (!p.decays) return gradient;
    const std::string decay = Compute("scale", {{"X", {p.name}}}, p.name + ".decay", p.shape);
    return Compute("sum", {{"X", {gradient, decay}}}, p.name + ".decayed", p.shape);
  }

  void AddOptimizer(const ParameterSpec& p, const std::string& gradient, const std::string& rate) {
    Op op = {p.optimizer,
             {{"Param", {p.name}}, {"Grad", {gradient}}, {"LearningRate", {rate}}},
             {{"ParamOut", {p.name}}}};
    const auto keep = [&](const std::string& slot, const Shape& shape) {
      op.SetInputs(slot, {Persist(p.name + "." + slot, shape, 0.9F)});
      op.SetOutputs(slot + "Out", {op.Input(slot)});
    };
    if (p.optimizer.ends_with("momentum")) keep("Velocity", p.shape);
    if (p.optimizer == "adam" || p.optimizer == "lamb") {
      for (const char* moment : {"Moment1", "Moment2"}) keep(moment, p.shape);
      for (const char* power : {"Beta1Pow", "Beta2Pow"}) keep(power, {1});
    }
    Add(std::move(op));
  }

  const ModelSpec& spec_;
  ProgramPair programs_;
};

}  // namespace

ProgramPair ModelPrograms(const ModelSpec& spec) { return Builder(spec).Run(); }

}  // namespace blockmap::test
