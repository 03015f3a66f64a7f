#include <algorithm>
#include <map>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "transpiler/passes/passes.h"

namespace blockmap {
namespace {

// Which pservers add to or read which totals, by the stage at whose end those are complete.
class Exchanges {
 public:
  Exchanges(const SlicedProgram& update, const std::vector<int>& stages,
            const std::vector<PserverShare>& shares, bool has_replicas)
      : flow_(update.flow), totals_(shares.size()) {
    std::vector<int> stage_of_total(flow_.var_count(), -1);
    for (int op = 0; op < flow_.op_count(); ++op) {
      if (update.program.top().ops[op].type != kReduceOp) continue;
      int& stage = stage_of_total[flow_.writes(op).front()];
      stage = std::max(stage, stages[op]);
      participants_.resize(std::max<size_t>(participants_.size(), stage + 1), 0);
    }
    if (participants_.empty()) return;
    std::vector<int> last_user(flow_.var_count(), -1);
    std::vector<bool> is_shared(participants_.size(), false);
    for (int j = 0; j < std::ssize(shares); ++j) {
      const auto note = [&](int var) {
        const int stage = stage_of_total[var];
        if (stage < 0 || last_user[var] == j) return;
        if (last_user[var] >= 0) is_shared[stage] = true;
        last_user[var] = j;
        totals_[j][stage].push_back(var);
      };
      for (const int op : shares[j].origins) {
        for (const Dataflow::Read read : flow_.reads(op)) note(read.var);
        for (const int var : flow_.writes(op)) note(var);
      }
    }
    // With replicas every total has two users, and any pserver may come to add up the parts.
    const size_t adders = has_replicas ? totals_.size() : 1;
    for (int stage = 0; stage < std::ssize(is_shared); ++stage) {
      if (!is_shared[stage]) continue;
      for (size_t j = 0; j < adders; ++j) totals_[j].try_emplace(stage);
      for (const auto& by_stage : totals_) participants_[stage] += by_stage.contains(stage) ? 1 : 0;
    }
  }

  // The pserver's blockmap_totals ops, each with its stage.
  std::vector<std::pair<int, Op>> OpsOf(int pserver) const {
    std::vector<std::pair<int, Op>> ops;
    for (const auto& [stage, totals] : totals_[pserver]) {
      std::vector<std::string> names;
      for (const int64_t var : totals) names.emplace_back(flow_.name(static_cast<int>(var)));
      ops.emplace_back(stage, Op{.type = kTotalsOp,
                                 .outputs = {{"Out", std::move(names)}},
                                 .attrs = {IntAttr("stage", stage), LongsAttr("ids", totals),
                                           IntAttr("participants", participants_[stage])}});
    }
    return ops;
  }

 private:
  const Dataflow& flow_;
  std::vector<std::map<int, std::vector<int64_t>>> totals_;  // By pserver, then stage.
  std::vector<int> participants_;
};

void SortByStage(const std::vector<int>& stages, std::vector<std::pair<int, Op>> exchanges,
                 PserverShare& share) {
  if (exchanges.empty()) return;
  std::vector<Op>& ops = share.programs.main.top().ops;
  std::vector<std::pair<int, Op>> staged;
  for (size_t index = 0; index < ops.size(); ++index) {
    staged.emplace_back(stages[share.origins[index]], std::move(ops[index]));
  }
  std::ranges::move(exchanges, std::back_inserter(staged));
  std::ranges::stable_sort(staged, {}, &std::pair<int, Op>::first);
  ops.clear();
  for (std::pair<int, Op>& each : staged) ops.push_back(std::move(each.second));
}

}  // namespace

std::vector<ProgramPair> ConnectPservers(const Model& model, const SlicedProgram& update,
                                         const std::vector<int>& stages,
                                         std::vector<PserverShare> shares) {
  const Exchanges exchanges(update, stages, shares, model.map.replicas > 1);
  std::vector<std::vector<std::pair<size_t, Op>>> insertions(shares.size());
  const absl::flat_hash_set<std::string> pushed(model.pushed_scalars.begin(),
                                                model.pushed_scalars.end());
  for (int j = 0; j < std::ssize(shares); ++j) {
    SortByStage(stages, exchanges.OpsOf(j), shares[j]);
    std::vector<std::string> scalars;
    for (const Var& var : shares[j].programs.main.top().vars) {
      if (pushed.contains(var.name)) scalars.push_back(var.name);
    }
    if (scalars.empty()) continue;
    insertions[j].emplace_back(0, Op{.type = kReceiveScalarsOp, .outputs = {{"Out", scalars}}});
  }
  const Attr reduction = StringAttr("reduction", Name(model.map.loss_reduction));
  const Attr by_rows = BoolAttr("rows", true);
  const Attr dense = BoolAttr("rows", false);
  for (const Variable& variable : model.map.variables) {
    for (const Block& block : variable.blocks) {
      const Attr id = LongAttr("block", block.id);
      ForEachOwner(block, [&](int owner) {
        if (!variable.frozen()) {
          const std::string gradient =
              absl::StrCat(variable.gradient, BlockSuffix(variable, block));
          insertions[owner].emplace_back(
              0, Op{.type = kReceiveOp,
                    .outputs = {{"Out", {gradient}}},
                    .attrs = {id, variable.push_rows ? by_rows : dense, reduction}});
        }
        insertions[owner].emplace_back(
            shares[owner].programs.main.top().ops.size(),
            Op{.type = kServeOp, .inputs = {{"X", {block.name}}}, .attrs = {id}});
      });
    }
  }
  std::vector<ProgramPair> pservers;
  for (size_t j = 0; j < shares.size(); ++j) {
    InsertOps(std::move(insertions[j]), shares[j].programs.main);
    pservers.push_back(std::move(shares[j].programs));
  }
  return pservers;
}

}  // namespace blockmap
