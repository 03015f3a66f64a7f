#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "plan/op_traits.h"
#include "transpiler/fluid/emit.h"

namespace blockmap::fluid {
namespace {

// Rewrites one lookup, or its gradient.
class LookupWriter {
 public:
  // `number` tells this op's temporaries from those of the table's other lookups.
  LookupWriter(const Wiring& wiring, const Variable& table, size_t number, OpWriter out)
      : wiring_(wiring), table_(table), number_(number), width_(table.row_elements()), out_(out) {}

  void Forward(const Op& lookup, const Var& ids) {
    const std::string& result = lookup.Output("Out");
    if (lookup.type == "lookup_table" && ids.shape().size() == 2) {
      return Fetch(lookup, ids.name, result);
    }
    // Stock fetches only a column of ids. Looking up row 0 of a local table of zeros shows what
    // shape and LoD the result must have, even if those are known only when it runs.
    const std::string rows = Temporary("rows", kFloat, {-1, width_});
    Fetch(lookup, Flatten("ids", ids.name, kId, 1), rows);
    Shape shape(ids.shape().begin(), ids.shape().end());
    const std::string zero_ids = Temporary("zero_ids", kId, shape);
    out_.Add("fill_zeros_like", {{"X", {ids.name}}}, {zero_ids});
    if (lookup.type == "lookup_table" && !shape.empty()) shape.pop_back();
    shape.push_back(width_);
    const std::string zero_table = out_.Constant(Name("zero_table"), kFloat, {1, width_}, 0);
    const std::string zeros = Temporary("zeros", kFloat, shape);
    out_.Add(lookup.type, {{"W", {zero_table}}, {"Ids", {zero_ids}}}, {zeros});
    const std::string dims = Temporary("dims", proto::VarType::INT32, Shape{std::ssize(shape)});
    out_.Add("shape", {{"Input", {zeros}}}, {dims});
    const std::string shaped = Temporary("shaped", kFloat, shape);
    out_.Add("reshape", {{"X", {rows}}, {"Shape", {dims}}}, {shaped},
             {IntsAttr("shape", std::vector<int32_t>(shape.begin(), shape.end()))});
    out_.Add("elementwise_add", {{"X", {zeros}}, {"Y", {shaped}}}, {result});
  }

  // A dense gradient would be as large as the table.
  Op SparseGradient(Op gradient) {
    const int64_t padding = gradient.GetInt("padding_idx", -1);
    if (!gradient.GetBool("is_sparse") && padding >= 0) {
      // A dense gradient leaves out the padding row, and a sparse one does not.
      const std::string ids = Flatten("ids", gradient.Input("Ids"), kId, 1);
      const std::string rows = Flatten("rows", gradient.Input("Out@GRAD"), kFloat, width_);
      const std::string padding_id =
          out_.Constant(Name("padding"), kId, {1}, static_cast<double>(padding));
      const std::string counts = Temporary("counts", proto::VarType::BOOL, Shape{-1, 1});
      out_.Add("not_equal", {{"X", {ids}}, {"Y", {padding_id}}}, {counts});
      const std::string mask = Temporary("mask", kFloat, {-1, 1});
      out_.Add("cast", {{"X", {counts}}}, {mask},
               {IntAttr("in_dtype", proto::VarType::BOOL), IntAttr("out_dtype", kFloat)});
      const std::string masked = Temporary("masked", kFloat, {-1, width_});
      out_.Add("elementwise_mul", {{"X", {rows}}, {"Y", {mask}}}, {masked});
      gradient.type = "lookup_table_grad";
      gradient.SetAttr(BoolAttr("grad_inplace", false));
      gradient.SetInputs("Ids", {ids});
      gradient.SetInputs("Out@GRAD", {masked});
    }
    gradient.SetAttr(BoolAttr("is_sparse", true));
    return gradient;
  }

 private:
  static constexpr DataType kFloat = proto::VarType::FP32;
  static constexpr DataType kId = proto::VarType::INT64;

  std::string Name(absl::string_view purpose) const {
    return wiring_.names().Derived(table_.name, absl::StrCat(purpose, number_));
  }
  std::string Temporary(absl::string_view purpose, DataType dtype, const Shape& shape) {
    return out_.Declare(TensorVar(Name(purpose), dtype, shape));
  }

  std::string Flatten(absl::string_view purpose, const std::string& from, DataType dtype,
                      int64_t columns) {
    std::string flat = Temporary(purpose, dtype, {-1, columns});
    out_.Add("reshape", {{"X", {from}}}, {flat},
             {IntsAttr("shape", std::vector<int32_t>{-1, static_cast<int32_t>(columns)})});
    return flat;
  }

  void Fetch(const Op& lookup, const std::string& ids, const std::string& rows) {
    std::vector<std::string> blocks;
    std::vector<std::string> endpoints;
    for (const Block& block : table_.blocks) {
      blocks.push_back(block.name);
      endpoints.push_back(wiring_.map().pservers[block.pserver]);
    }
    out_.Add("distributed_lookup_table", {{"Ids", {ids}}, {"W", {table_.name}}}, {},
             {StringsAttr("table_names", blocks), StringsAttr("endpoints", endpoints),
              LongsAttr("height_sections", BlockRows(table_)),
              LongAttr("padding_idx", lookup.GetInt("padding_idx", -1))})
        .outputs = {{"Outputs", {rows}}};
  }

  const Wiring& wiring_;
  const Variable& table_;
  const size_t number_;
  const int64_t width_;
  OpWriter out_;
};

}  // namespace

void LookUpRemotely(const Wiring& wiring, Model& model) {
  absl::flat_hash_map<absl::string_view, const Variable*> tables;
  for (const Variable& variable : model.map.variables) {
    if (variable.pull_rows) tables.emplace(variable.name, &variable);
  }
  if (tables.empty()) return;
  OpBlock& top = model.trainer.top();
  const Dataflow flow(model.trainer);
  OpBlock rewritten;
  // The analysis has made sure that only sums read the lookups' gradients.
  absl::flat_hash_set<std::string> sparse;
  for (size_t index = 0; index < top.ops.size(); ++index) {
    Op& op = top.ops[index];
    const auto table = tables.find(op.Input("W"));
    if (table == tables.end()) {
      if (op.type == "sum" && sparse.contains(op.Input("X"))) sparse.insert(op.Output("Out"));
      rewritten.ops.push_back(std::move(op));
      continue;
    }
    LookupWriter writer(wiring, *table->second, index, OpWriter(rewritten));
    if (IsLookup(op)) {
      writer.Forward(op, *flow.Declaration(op.Input("Ids")));
    } else {
      sparse.insert(op.Output("W@GRAD"));
      rewritten.ops.push_back(writer.SparseGradient(std::move(op)));
    }
  }
  model.ops_before_update += rewritten.ops.size() - top.ops.size();
  top.ops = std::move(rewritten.ops);
  for (Var& var : top.vars) {
    if (!sparse.contains(var.name) || var.is_sparse()) continue;
    var = TensorVar(var.name, var.dtype(), var.shape(), proto::VarType::SELECTED_ROWS);
  }
  std::ranges::move(rewritten.vars, std::back_inserter(top.vars));
}

}  // namespace blockmap::fluid
