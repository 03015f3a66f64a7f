#include "plan/bind.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/figures.h"

namespace blockmap {
namespace {

using Moves = absl::flat_hash_map<std::string, std::string>;

// Stock Paddle's ops name the pservers that they serve as or talk to.
void MoveEndpoints(const Moves& moves, Op& op) {
  const auto moved = [&](const std::string& endpoint) {
    const auto found = moves.find(endpoint);
    return found == moves.end() ? endpoint : found->second;
  };
  if (op.FindAttr("endpoint") != nullptr) {
    op.SetAttr(StringAttr("endpoint", moved(op.GetString("endpoint"))));
  }
  for (const char* name : {"endpoints", "epmap"}) {
    std::vector<std::string> endpoints = op.GetStrings(name);
    for (std::string& endpoint : endpoints) endpoint = moved(endpoint);
    if (!endpoints.empty()) op.SetAttr(StringsAttr(name, endpoints));
  }
}

}  // namespace

absl::Status BindCounts(BlockMap& map, int pservers, int trainers) {
  if (pservers != std::ssize(map.pservers)) {
    return BadInput("the plan is for ", Counted(std::ssize(map.pservers), "pserver"), ", not ",
                    pservers, "; ask for that many, or transpile again");
  }
  if (map.target != Target::kNative && trainers != map.trainers) {
    return BadInput("the plan has programs for ", Counted(map.trainers, "trainer"), ", not ",
                    trainers, "; ask for that many, or transpile again");
  }
  for (const Variable& variable : map.variables) {
    if (variable.frozen() || variable.push_rows || map.pserver_memory_bytes.empty()) continue;
    for (const Block& block : variable.blocks) {
      const __int128 change =
          __int128{trainers - map.trainers} * block.size_elements * variable.element_bytes();
      ForEachOwner(block, [&](int owner) {
        int64_t& bytes = map.pserver_memory_bytes[owner];
        bytes = static_cast<int64_t>(std::clamp<__int128>(bytes + change, 0, kMaxMemoryBytes));
      });
    }
  }
  map.trainers = trainers;
  return absl::OkStatus();
}

absl::Status BindPlan(Plan& plan, const std::vector<std::string>& pservers, int trainers) {
  RETURN_IF_ERROR(BindCounts(plan.map, static_cast<int>(pservers.size()), trainers));
  Moves moves;
  for (size_t j = 0; j < pservers.size(); ++j) moves[plan.map.pservers[j]] = pservers[j];
  plan.map.pservers = pservers;
  if (plan.map.target == Target::kNative) return absl::OkStatus();
  ForEachProgram(plan, [&](const std::string& /*stem*/, Program& program) {
    for (OpBlock& block : program.blocks) {
      for (Op& op : block.ops) MoveEndpoints(moves, op);
    }
  });
  return absl::OkStatus();
}

}  // namespace blockmap
