#include "transpiler/fluid/op_writer.h"

#include "absl/strings/str_format.h"

namespace blockmap::fluid {
namespace {

// Paddle's values of `op_role`.
constexpr int kRpcRole = 4;
constexpr int kDistRole = 8;

}  // namespace

std::string OpWriter::Declare(Var var) { return vars_.emplace_back(std::move(var)).name; }

Op& OpWriter::Add(std::string type, std::vector<Slot> inputs, std::vector<std::string> out,
                  std::vector<Attr> attrs) {
  static const Attr kRole = IntAttr("op_role", kDistRole);
  attrs.push_back(kRole);
  return ops_.emplace_back(Op{.type = std::move(type),
                              .inputs = std::move(inputs),
                              .outputs = {{"Out", std::move(out)}},
                              .attrs = std::move(attrs)});
}

void OpWriter::AddRpc(std::string type, std::vector<std::string> in, std::vector<std::string> out,
                      Attr endpoints, int rank) {
  static const Attr kRole = IntAttr("op_role", kRpcRole);
  ops_.push_back({.type = std::move(type),
                  .inputs = {{"X", std::move(in)}},
                  .outputs = {{"Out", std::move(out)}},
                  .attrs = {std::move(endpoints), IntAttr("trainer_id", rank), kRole}});
}

std::string OpWriter::Constant(std::string name, DataType dtype, const Shape& shape, double value) {
  // As text, since the attribute `value` is a float32.
  Add("fill_constant", {}, {name},
      {LongsAttr("shape", shape), IntAttr("dtype", dtype),
       StringAttr("str_value", absl::StrFormat("%.17g", value))});
  return Declare(TensorVar(std::move(name), dtype, shape));
}

}  // namespace blockmap::fluid
