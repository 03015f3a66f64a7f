#include "transpiler/planning/memory.h"

#include <algorithm>

#include "plan/plan.h"

namespace blockmap {
namespace {

void AddProduct(int64_t& total, int64_t count, int64_t bytes) {
  int64_t product = 0;
  const bool overflows = __builtin_mul_overflow(count, bytes, &product);
  total = overflows || product > kMaxMemoryBytes - total ? kMaxMemoryBytes : total + product;
}

bool OutlivesAStage(const Dataflow& flow, const std::vector<int>& stages, int var) {
  return std::ranges::any_of(flow.readers(var), [&](int reader) {
    const int writer = flow.WriterOf(flow.name(var), reader);
    return writer != Dataflow::kNone && stages[writer] != stages[reader];
  });
}

}  // namespace

MemoryModel::MemoryModel(const BlockMap& map, const SlicedProgram& update,
                         const std::vector<int>& stages)
    : costs_(map.variables.size()), replicas_(map.replicas) {
  const Dataflow& flow = update.flow;
  for (int var = 0; var < flow.var_count(); ++var) {
    const Var& declared = *flow.declaration(var);
    if (declared.kind() != proto::VarType::LOD_TENSOR) continue;
    const int64_t bytes = DataTypeBytes(declared.dtype());
    const int64_t elements = ElementCount(declared.shape()).value_or(0);
    const int parameter = update.var_parameter[var];
    if (parameter == SlicedProgram::kReplicated) {
      if (elements > 1) AddProduct(replicated_bytes_, elements, bytes);
      continue;
    }
    const Variable& variable = map.variables[parameter];
    int64_t copies = declared.persistable() || OutlivesAStage(flow, stages, var) ? 1 : 0;
    if (declared.name == variable.gradient) copies = variable.push_rows ? 1 : map.trainers;
    if (update.var_is_cut[var]) {
      AddProduct(costs_[parameter].bytes_a_row, variable.row_elements(), copies * bytes);
    } else if (elements > 1) {
      AddProduct(costs_[parameter].bytes_an_owner, elements, copies * bytes);
    }
  }
  for (size_t index = 0; index < costs_.size(); ++index) {
    if (const std::optional<Hashing>& rules = map.variables[index].hashing) {
      costs_[index].bytes_a_row = std::max(rules->max_bytes / Hashing::kShards, rules->key_bytes);
    }
    costs_[index].rows = map.variables[index].elements() / map.variables[index].row_elements();
  }
}

std::vector<int64_t> MemoryModel::PserverBytes(const Placement& placement, int pservers) const {
  std::vector<int64_t> bytes(pservers, 0);
  for (size_t index = 0; index < costs_.size(); ++index) {
    for (const Cut& cut : placement.cuts[index]) {
      ForEachOwner(cut, [&](int owner) {
        int64_t& total = bytes[owner];
        if (total == 0) total = replicated_bytes_;
        AddProduct(total, cut.rows, costs_[index].bytes_a_row);
        AddProduct(total, 1, costs_[index].bytes_an_owner);
      });
    }
  }
  return bytes;
}

int64_t MemoryModel::TotalBytes() const {
  int64_t total = 0;
  for (const Cost& cost : costs_) {
    AddProduct(total, cost.rows, cost.bytes_a_row);
    AddProduct(total, 1, cost.bytes_an_owner);
  }
  AddProduct(total, replicas_ - 1, total);
  return total;
}

}  // namespace blockmap
