#include "transpiler/fluid/wiring.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/hash.h"

namespace blockmap::fluid {

Wiring::Wiring(const NameMaker& names, const Model& model, const std::vector<PserverShare>& shares)
    : names_(names), map_(model.map), expectations_(shares.size()) {
  const absl::flat_hash_set<std::string> fed(model.pushed_scalars.begin(),
                                             model.pushed_scalars.end());
  for (size_t j = 0; j < shares.size(); ++j) {
    const OpBlock& update = shares[j].programs.main.top();
    expectations_[j].steps = expectations_[j].token = !update.ops.empty();
    for (const Var& var : update.vars) {
      if (fed.contains(var.name)) expectations_[j].scalars.push_back(var);
    }
  }
  for (const Variable& variable : map_.variables) {
    if (!sync() || variable.push_rows || variable.pull_rows) continue;
    for (const Block& block : variable.blocks) expectations_[block.pserver].token = false;
  }
}

Var Wiring::Gradient(const Variable& variable, const Block& block, int rank) const {
  return TensorVar(SentName(absl::StrCat(variable.gradient, BlockSuffix(variable, block)), rank),
                   TypeOf(variable), BlockShape(variable, block),
                   variable.push_rows ? proto::VarType::SELECTED_ROWS : proto::VarType::LOD_TENSOR);
}

Var Wiring::Scalar(const Var& fed, int rank) const {
  return TensorVar(SentName(fed.name, rank), fed.dtype(), fed.shape());
}

Var Wiring::Token(int rank) const {
  return TensorVar(names_.Derived("step", absl::StrCat("of_trainer_", rank)), proto::VarType::FP32,
                   Shape{1});
}

std::string Wiring::SentName(const std::string& name, int rank) const {
  // An async pserver takes names apart at these.
  const bool misread = absl::StrContains(name, ':') || absl::StrContains(name, "@PIECE");
  return misread ? names_.Derived(HashText(StableHash(name)), absl::StrCat("hash.trainer_", rank))
                 : names_.Derived(name, absl::StrCat("trainer_", rank));
}

DataType TypeOf(const Variable& variable) {
  return DataTypeNamed(variable.dtype).value_or(proto::VarType::FP32);
}

std::vector<int64_t> BlockRows(const Variable& variable) {
  std::vector<int64_t> rows;
  rows.reserve(variable.blocks.size());
  for (const Block& block : variable.blocks) {
    rows.push_back(block.size_elements / variable.row_elements());
  }
  return rows;
}

}  // namespace blockmap::fluid
