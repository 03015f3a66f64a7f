#include "plan/plan.h"

#include <array>
#include <bit>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/hash.h"
#include "plan/keys.h"

namespace blockmap {

int64_t Hashing::ShardOf(int64_t key) { return ShardOfCode(CodeOfKey(key)); }

int64_t Variable::elements() const { return ElementCount(shape).value_or(0); }

int64_t Variable::row_elements() const {
  return shape.empty() ? 1 : ElementCount(std::span(shape).subspan(1)).value_or(1);
}

int64_t Variable::element_bytes() const {
  return DataTypeBytes(DataTypeNamed(dtype).value_or(proto::VarType::FP32));
}

std::vector<int64_t> BlockMap::PserverElements() const {
  std::vector<int64_t> elements(pservers.size());
  for (const Variable& variable : variables) {
    for (const Block& block : variable.blocks) elements.at(block.pserver) += block.size_elements;
  }
  return elements;
}

std::string TrainerStem(Target target, int rank) {
  return target == Target::kNative ? "trainer" : absl::StrCat("trainer_", rank);
}

std::string PserverStem(int pserver) { return absl::StrCat("pserver_", pserver); }

absl::string_view BlockSuffix(const Variable& variable, const Block& block) {
  return absl::StripPrefix(block.name, variable.name);
}

Shape BlockShape(const Variable& variable, const Block& block) {
  Shape shape = variable.shape;
  if (!shape.empty()) shape[0] = block.size_elements / variable.row_elements();
  return shape;
}

std::string PlanFingerprint(const BlockMap& map) {
  SequenceHash hash;
  hash.Add(map.model_fingerprint).Add(Name(map.target)).Add(Name(map.mode));
  hash.Add(Name(map.loss_reduction)).Add(map.pservers.size());
  if (map.replicas != 1) hash.Add("replicas").Add(map.replicas);
  for (const Variable& variable : map.variables) {
    hash.Add(variable.name).Add(variable.blocks.size());
    if (const std::optional<Hashing>& rules = variable.hashing) {
      hash.Add(rules->admit_after).Add(std::bit_cast<uint64_t>(rules->admit_probability));
      hash.Add(rules->evict_after).Add(rules->max_bytes).Add(rules->key_bytes);
      hash.Add(rules->evicts_when_full ? "evict" : "fail");
    }
    if (variable.own_rate) hash.Add(std::bit_cast<uint64_t>(*variable.own_rate));
    if (!variable.transit_dtype.empty()) hash.Add(variable.transit_dtype);
    for (const Block& block : variable.blocks) {
      hash.Add(block.offset_elements).Add(block.size_elements).Add(block.pserver);
      if (map.replicas == 1) continue;
      hash.Add(block.replicas.size());
      for (const int replica : block.replicas) hash.Add(replica);
    }
  }
  return HashText(hash.value());
}

void StampPlan(Plan& plan) {
  plan.map.fingerprint = PlanFingerprint(plan.map);
  ForEachProgram(plan, [&](const std::string& stem, Program& program) {
    proto::PlanStamp& stamp = *program.header.mutable_blockmap_plan();
    stamp.set_fingerprint(plan.map.fingerprint);
    stamp.set_program(stem);
  });
}

const char* Name(Mode mode) { return mode == Mode::kSync ? "sync" : "async"; }
const char* Name(Policy policy) { return policy == Policy::kBalanced ? "balanced" : "round-robin"; }
const char* Name(Target target) { return target == Target::kNative ? "native" : "fluid-1.8"; }
const char* Name(LossReduction reduction) {
  return reduction == LossReduction::kMean ? "mean" : "sum";
}
const char* Name(PersistableClass kind) {
  constexpr std::array kNames = {"parameter", "state", "replicated", "frozen", "trainer"};
  return kNames.at(static_cast<size_t>(kind));
}

}  // namespace blockmap
