#include "runtime/bench/workload.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "absl/random/zipf_distribution.h"
#include "absl/strings/str_cat.h"

namespace blockmap::bench {
namespace {

using proto::VarType;

class Builder {
 public:
  explicit Builder(const Workload& workload) : workload_(workload) {
    for (Program* program : {&programs_.main, &programs_.startup}) {
      program->header.mutable_version()->set_version(2'006'002);
      program->AddBlock(-1);
    }
  }

  ProgramPair Run() && {
    Persist("learning_rate", {1}, kLearningRate);
    if (workload_.is_sparse()) {
      AddTable();
    } else {
      const bool is_big = workload_.name == "big";
      for (int64_t index = 0; index < (is_big ? 16 : 200) * workload_.scale; ++index) {
        const Shape shape = {is_big ? 1 << 20 : 1 << 10};
        const std::string weight = Persist(absl::StrCat("w", index), shape, 0);
        AddTerm(weight, shape);
        AddOptimizer(weight, shape);
      }
    }
    std::vector<Op>& ops = programs_.main.top().ops;
    ops.push_back({"sum", {{"X", terms_}}, {{"Out", {Declare("loss", {1})}}}});
    ops.push_back(Fill(Declare("loss@GRAD", {1}), {1}, 1));
    ops.insert(ops.end(), backward_.begin(), backward_.end());
    ops.insert(ops.end(), update_.begin(), update_.end());
    return std::move(programs_);
  }

 private:
  static Op Fill(const std::string& name, const Shape& shape, float value) {
    return {.type = "fill_constant",
            .outputs = {{"Out", {name}}},
            .attrs = {LongsAttr("shape", shape), FloatAttr("value", value)}};
  }

  std::string Declare(const std::string& name, const Shape& shape,
                      VarType::Type kind = VarType::LOD_TENSOR) {
    programs_.main.top().vars.push_back(TensorVar(name, VarType::FP32, shape, kind));
    return name;
  }

  std::string Persist(const std::string& name, const Shape& shape, float value) {
    for (Program* program : {&programs_.main, &programs_.startup}) {
      program->top().vars.push_back(TensorVar(name, VarType::FP32, shape).WithPersistable(true));
    }
    programs_.startup.top().ops.push_back(Fill(name, shape, value));
    return name;
  }

  void AddTerm(const std::string& x, const Shape& shape) {
    const Attr all = BoolAttr("reduce_all", true);
    terms_.push_back(Declare(x + ".sum", {1}));
    programs_.main.top().ops.push_back(
        {"reduce_sum", {{"X", {x}}}, {{"Out", {terms_.back()}}}, {all}});
    backward_.push_back({"reduce_sum_grad",
                         {{"X", {x}}, {"Out@GRAD", {"loss@GRAD"}}},
                         {{"X@GRAD", {Declare(x + "@GRAD", shape)}}},
                         {all}});
  }

  void AddTable() {
    const Shape shape = {workload_.table_rows(), kTableWidth};
    programs_.main.top().vars.push_back(TensorVar("ids", VarType::INT64, Shape{-1}));
    Op lookup = {"lookup_table_v2",
                 {{"Ids", {"ids"}}, {"W", {Persist("table", shape, 0)}}},
                 {{"Out", {Declare("rows", {-1, kTableWidth})}}},
                 {BoolAttr("is_sparse", true)}};
    programs_.main.top().ops.push_back(lookup);
    AddTerm("rows", {-1, kTableWidth});
    lookup.type = "lookup_table_v2_grad";
    lookup.SetInputs("Out@GRAD", {"rows@GRAD"});
    lookup.outputs = {{"W@GRAD", {Declare("table@GRAD", shape, VarType::SELECTED_ROWS)}}};
    backward_.push_back(lookup);
    AddOptimizer("table", shape);
  }

  void AddOptimizer(const std::string& weight, const Shape& shape) {
    Op& op = update_.emplace_back(
        Op{workload_.optimizer,
           {{"Param", {weight}}, {"Grad", {weight + "@GRAD"}}, {"LearningRate", {"learning_rate"}}},
           {{"ParamOut", {weight}}}});
    const auto keep = [&](const std::string& slot, const Shape& size, float value) {
      op.SetInputs(slot, {Persist(weight + "." + slot, size, value)});
      op.SetOutputs(slot + "Out", {op.Input(slot)});
    };
    if (workload_.optimizer == "adagrad") keep("Moment", shape, 0);
    if (workload_.optimizer != "adam") return;
    keep("Moment1", shape, 0);
    keep("Moment2", shape, 0);
    keep("Beta1Pow", {1}, 0.9F);
    keep("Beta2Pow", {1}, 0.999F);
  }

  const Workload& workload_;
  ProgramPair programs_;
  std::vector<std::string> terms_;
  std::vector<Op> backward_;
  std::vector<Op> update_;
};

}  // namespace

ProgramPair WorkloadPrograms(const Workload& workload) { return Builder(workload).Run(); }

IdSource::IdSource(const Workload& workload)
    : count_(workload.all_steps() * kIdsInAStep), rows_(workload.table_rows()) {
  std::iota(rows_.begin(), rows_.end(), 0);
  std::ranges::shuffle(rows_, std::mt19937_64(0));
}

std::vector<int64_t> IdSource::IdsOf(int rank) const {
  std::mt19937_64 random(rank + 1);
  absl::zipf_distribution<int64_t> popularity(std::ssize(rows_) - 1, 1.1);
  std::vector<int64_t> ids(count_);
  for (int64_t& id : ids) id = popularity(random);
  for (int64_t& id : ids) id = rows_[id];
  return ids;
}

}  // namespace blockmap::bench
