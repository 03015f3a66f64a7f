#include "transpiler/tables/rewrite.h"

#include <algorithm>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "plan/op_traits.h"

namespace blockmap {
namespace {

// A pass may be cut inside a longer row.
constexpr int64_t kMaxRowWiseWidth = 256;

bool Names(const std::vector<Slot>& slots, const std::string& name) {
  return std::ranges::any_of(slots, [&](const Slot& slot) {
    return std::ranges::find(slot.args, name) != slot.args.end();
  });
}

bool Uses(const Op& op, const std::string& name) {
  return Names(op.inputs, name) || Names(op.outputs, name);
}

// Not those that reach it only through a sub-block. A copy, so that they may be edited.
std::vector<int> OpsNaming(const IndexedProgram& program, const std::string& name) {
  std::vector<int> numbers;
  for (const int number : program.Users(name)) {
    if (Uses(program.op(number), name)) numbers.push_back(number);
  }
  return numbers;
}

Op FillOp(const Var& var, const TableConfig::Initializer& initializer) {
  Op op = {.type = initializer.op,
           .outputs = {{"Out", {var.name}}},
           .attrs = {LongsAttr("shape", var.shape()), IntAttr("dtype", var.dtype())}};
  for (const auto& [name, value] : initializer.attributes) op.SetAttr(DoubleAttr(name, value));
  return op;
}

bool IsLazy(const Op& op) {
  return IsOneOf(op.type, {"sgd", "adagrad", "ftrl"}) ||
         (op.type == "adam" && op.GetBool("lazy_mode") && !op.GetBool("amsgrad"));
}

}  // namespace

TableRewriter::TableRewriter(std::string table, IndexedProgram& main, IndexedProgram& startup)
    : table_(std::move(table)), main_(main), startup_(startup) {}

const Var& TableRewriter::declaration() const { return *main_.FindVar(table_); }

std::optional<int> TableRewriter::OptimizerNumber() const {
  std::vector<int> numbers = OpsNaming(main_, table_);
  std::erase_if(numbers, [&](int number) {
    return !IsOptimizer(main_.op(number)) || main_.op(number).Input("Param") != table_;
  });
  return numbers.size() == 1 ? std::optional(numbers[0]) : std::nullopt;
}

Op* TableRewriter::optimizer() const {
  const std::optional<int> number = OptimizerNumber();
  return number ? &main_.op(*number) : nullptr;
}

void TableRewriter::RemoveIfUnused(const std::string& name) {
  if (!main_.Users(name).empty() || main_.IsNamedInSubBlock(name)) return;
  for (const int number : OpsNaming(startup_, name)) {
    const Op& op = startup_.op(number);
    if (op.type == "fill_constant" && op.Output("Out") == name) startup_.RemoveOp(number);
  }
  if (!OpsNaming(startup_, name).empty()) return;
  main_.RemoveVar(name);
  startup_.RemoveVar(name);
}

std::string TableRewriter::AddState(const std::string& name, const Shape& shape, double value) {
  const Var var = TensorVar(name, declaration().dtype(), shape).WithPersistable(true);
  main_.AddVar(var);
  startup_.AddVar(var);
  startup_.AppendOp(FillOp(var, {"fill_constant", {{"value", value}}}));
  return name;
}

void TableRewriter::ReplaceOptimizer(const TableConfig::Optimizer& wanted, const NameMaker& names) {
  const Op old = *optimizer();
  const bool is_row_wise = wanted.name == "rowwise_adagrad";
  Op op = {.type = is_row_wise ? "adagrad" : wanted.name, .outputs = {{"ParamOut", {table_}}}};
  for (const char* slot : {"Param", "Grad", "LearningRate"}) op.SetInputs(slot, {old.Input(slot)});
  if (old.FindAttr("op_role") != nullptr) op.SetAttr(IntAttr("op_role", old.GetInt("op_role")));
  const Shape shape(declaration().shape().begin(), declaration().shape().end());
  const auto keep = [&](const char* slot, const char* out, const Shape& size, double value) {
    op.SetInputs(slot, {AddState(names.Derived(table_, slot), size, value)});
    op.SetOutputs(out, {op.Input(slot)});
  };
  for (const auto& [name, value] : wanted.settings) {
    if (name != "initial_accumulator") op.SetAttr(FloatAttr(name, static_cast<float>(value)));
  }
  if (op.type == "adagrad") {
    keep("Moment", "MomentOut", shape, wanted.settings.at("initial_accumulator"));
    if (is_row_wise) op.SetAttr(BoolAttr(kRowWiseAttribute, true));
  } else if (op.type == "adam") {
    keep("Moment1", "Moment1Out", shape, 0);
    keep("Moment2", "Moment2Out", shape, 0);
    keep("Beta1Pow", "Beta1PowOut", {1}, op.GetFloat("beta1"));
    keep("Beta2Pow", "Beta2PowOut", {1}, op.GetFloat("beta2"));
    op.SetAttr(BoolAttr("lazy_mode", true));
    op.SetAttr(BoolAttr("blockmap_reads_powers_first", true));
  } else if (op.type == "ftrl") {
    keep("SquaredAccumulator", "SquaredAccumOut", shape, wanted.settings.at("initial_accumulator"));
    keep("LinearAccumulator", "LinearAccumOut", shape, 0);
  }
  main_.ReplaceOp(*OptimizerNumber(), std::move(op));
  ForEachArg(old.inputs, [&](const std::string& name) { RemoveIfUnused(name); });
}

void TableRewriter::SetBounds(double low, double high) const {
  optimizer()->SetAttr(DoubleAttr(kLowAttribute, low));
  optimizer()->SetAttr(DoubleAttr(kHighAttribute, high));
}

void TableRewriter::ReplaceInitializer(const TableConfig::Initializer& wanted) {
  for (const int number : OpsNaming(startup_, table_)) {
    if (Names(startup_.op(number).outputs, table_)) startup_.RemoveOp(number);
  }
  startup_.PrependOp(FillOp(declaration(), wanted));
}

std::vector<std::string> TableRewriter::ShapedLikeTheTable() const {
  std::vector<std::string> names = {table_};
  absl::flat_hash_set<std::string> found = {table_};
  const auto note = [&](const std::string& name) {
    const Var* var = main_.FindVar(name);
    if (var != nullptr && std::ranges::equal(var->shape(), declaration().shape()) &&
        found.insert(name).second) {
      names.push_back(name);
    }
  };
  absl::flat_hash_set<int> visited;
  // NOLINTNEXTLINE(modernize-loop-convert): `note` appends to `names`.
  for (size_t next = 0; next < names.size(); ++next) {
    for (const int number : main_.Users(names[next])) {
      const Op& op = main_.op(number);
      // A batch may happen to have as many ids as the table has rows.
      if (IsLookup(op) || !visited.insert(number).second) continue;
      if (!IsLookupGradient(op)) ForEachArg(op.inputs, note);
      ForEachArg(op.outputs, note);
    }
  }
  return names;
}

absl::Status TableRewriter::CheckIsLazy(const std::vector<std::string>& stored) const {
  const Op* const own = optimizer();
  std::set<int> users;
  for (const std::string& name : stored) {
    for (const int number : OpsNaming(main_, name)) users.insert(number);
  }
  for (const int number : users) {
    const Op& op = main_.op(number);
    if (IsLookup(op)) continue;
    if (IsLookupGradient(op)) {
      const Var* gradient = main_.FindVar(op.Output("W@GRAD"));
      if (gradient == nullptr || gradient->is_sparse() || op.pir_op >= 0) continue;
      return BadInput("its gradient is dense; look it up with is_sparse=True");
    }
    if (&op == own && IsLazy(op)) continue;
    return BadInput("op ", Quote(op.type), " would touch every key in every step; ",
                    &op == own ? "use SGD, Adagrad, FTRL or Adam with lazy_mode, or give the table "
                                 "an optimizer in --table-config"
                               : "only lookups and its optimizer may use it, so give it no "
                                 "regularizer or moving average, and tie it to no other layer");
  }
  return absl::OkStatus();
}

absl::Status TableRewriter::ReshapeInitializer(const std::string& name, const Shape& shape) {
  int writers = 0;
  for (const int number : OpsNaming(startup_, name)) {
    Op& op = startup_.op(number);
    const bool draws_each = op.type == "fill_constant" || ActionOf(op) == OpAction::kRandomFill;
    if (!draws_each || ActionOf(op) == OpAction::kUnknown || !op.Input("ValueTensor").empty() ||
        ++writers > 1) {
      return BadInput("op ", Quote(op.type), " of the startup program cannot make a row of ",
                      Quote(name), " for any key; give it a constant, uniform or normal ",
                      "initializer, there or in --table-config");
    }
    op.SetAttr(LongsAttr("shape", shape));
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> TableRewriter::MakeHashed() {
  const Var table = declaration();
  if (table.shape().size() != 2 || table.shape()[1] <= 0 || table.shape()[1] > kMaxKeyWidth ||
      (table.dtype() != proto::VarType::FP32 && table.dtype() != proto::VarType::FP64)) {
    return BadInput("it is ", DataTypeName(table.dtype()), " ", ShapeText(table.shape()),
                    "; make it a matrix of float32 or float64, at most ", kMaxKeyWidth, " wide");
  }
  const Shape shape = {Hashing::kShards, table.shape()[1]};
  const bool is_row_wise = optimizer() != nullptr && optimizer()->GetBool(kRowWiseAttribute);
  if (is_row_wise && shape[1] > kMaxRowWiseWidth) {
    return BadInput("rowwise_adagrad is for rows of up to ", kMaxRowWiseWidth, " numbers");
  }
  const std::vector<std::string> members = ShapedLikeTheTable();
  std::vector<std::string> stored = members;
  std::erase_if(stored, [&](const auto& name) { return !main_.FindVar(name)->persistable(); });
  RETURN_IF_ERROR(CheckIsLazy(stored));
  for (const std::string& name : stored) RETURN_IF_ERROR(ReshapeInitializer(name, shape));
  for (const IndexedProgram* program : {&main_, &startup_}) {
    for (const std::string& name : members) {
      Var* var = program->FindVar(name);
      if (var == nullptr) continue;
      *var = name == table_ ? TensorVar(name, table.dtype(), shape).WithPersistable(true)
                            : var->WithShape(shape);
    }
  }
  for (const int number : main_.Users(table_)) {
    Op& op = main_.op(number);
    if (!(IsLookup(op) || IsLookupGradient(op)) || op.Input("W") != table_) continue;
    op.SetAttr(BoolAttr("is_distributed", true));
    if (op.FindAttr("entry") != nullptr) op.SetAttr(StringAttr("entry", "none"));
  }
  const int64_t elements = is_row_wise ? shape[1] + 1 : shape[1] * std::ssize(stored);
  return elements * DataTypeBytes(table.dtype());
}

}  // namespace blockmap
