#include "transpiler/verify/step.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "base/text.h"
#include "plan/keys.h"
#include "plan/plan.h"

namespace blockmap::verify {
namespace {

constexpr std::array kMainOps = {kReceiveOp, kReceiveScalarsOp, kServeOp,    kReduceOp,
                                 kTotalsOp,  kLambDirectionOp,  kLambApplyOp};

// In a step a persistable has a value from the start; in startup nothing has.
void CheckValuesExist(const ProgramIndex& program, bool persistables_exist) {
  for (int position = 0; position < program.op_count(); ++position) {
    ForEachArg(program.op(position).inputs, [&](const std::string& name) {
      const Usage& usage = program[name];
      if (usage.var == nullptr) {
        program.Fault(program.OpText(position), " reads ", Quote(name), ", which is not declared");
      } else if (!usage.WrittenBefore(position) &&
                 !(persistables_exist && usage.var->persistable())) {
        program.Fault(program.OpText(position), " reads ", Quote(name),
                      " before anything has written it");
      }
    });
    ForEachArg(program.op(position).outputs, [&](const std::string& name) {
      if (program[name].var != nullptr) return;
      program.Fault(program.OpText(position), " writes ", Quote(name), ", which is not declared");
    });
  }
}

// Pserver 0 adds up the others' totals even if it owns nothing.
void CheckIdle(const ProgramIndex& program, int pserver) {
  for (int position = 0; position < program.op_count(); ++position) {
    if (pserver == 0 && program.op(position).type == kTotalsOp) continue;
    return program.Fault("pserver ", pserver, " owns no block but runs ", program.OpText(position));
  }
}

class StepVerifier {
 public:
  StepVerifier(const MapIndex& map, const Pushed& pushed, const PserverPrograms& programs,
               BlockOf& block_of)
      : map_(map),
        pushed_(pushed),
        main_(programs.main),
        pserver_(programs.pserver),
        block_of_(block_of) {}

  void Run() {
    for (int position = 0; position < main_.op_count(); ++position) {
      const std::string& type = main_.op(position).type;
      if (type == kReceiveOp) {
        CheckReceive(position);
      } else if (type == kServeOp) {
        CheckServe(position);
      } else if (type == kReceiveScalarsOp) {
        CheckScalars(position);
      } else {
        CheckOwnRate(position);
        FollowBlock(position);
      }
    }
    for (const int64_t id : map_.owned[pserver_]) {
      const Counts counts = counts_[id];
      const bool frozen = map_.VariableOf(id).frozen();
      if (counts.receives != (frozen ? 0 : 1)) {
        main_.Fault("the gradient of block ", BlockText(id), " is received ",
                    Counted(counts.receives, "time"), " instead of ", frozen ? "never" : "once");
      }
      if (counts.serves != 1) {
        main_.Fault("block ", BlockText(id), " is served ", Counted(counts.serves, "time"),
                    " instead of once");
      }
    }
  }

 private:
  struct Counts {
    int receives = 0;
    int serves = 0;
  };

  std::string BlockText(int64_t id) const { return Quote(map_.blocks[id].block->name); }

  // The block that the op names, or null after a fault.
  const Block* ExpectOwnBlock(int position) const {
    const int64_t id = main_.op(position).GetInt("block", -1);
    if (id < 0 || id >= std::ssize(map_.blocks)) {
      main_.Fault(main_.OpText(position), " names block ", id, ", which is not in the map");
      return nullptr;
    }
    const Block* block = map_.blocks[id].block;
    if (std::ranges::binary_search(map_.owned[pserver_], id)) return block;
    main_.Fault(main_.OpText(position), " names block ", BlockText(id), ", which pserver ",
                block->pserver, " owns");
    return nullptr;
  }

  void CheckReceive(int position) {
    const Block* block = ExpectOwnBlock(position);
    if (block == nullptr) return;
    ++counts_[block->id].receives;
    const Variable& variable = map_.VariableOf(block->id);
    const std::string* out = main_.ExpectOutput(position, "Out");
    if (out == nullptr || variable.frozen()) return;
    const auto fault = [&](const std::string& what) {
      main_.Fault("the gradient of block ", BlockText(block->id), " is received ", what);
    };
    const std::string name = absl::StrCat(variable.gradient, BlockSuffix(variable, *block));
    if (*out != name) return fault(absl::StrCat("into ", Quote(*out), " instead of ", Quote(name)));
    block_of_.emplace(*out, block->id);

    const Op& op = main_.op(position);
    const Var* sent = pushed_.gradients[map_.blocks[block->id].variable];
    const Var* gradient =
        main_.ExpectTensor(name, sent == nullptr ? variable.dtype : DataTypeName(sent->dtype()),
                           BlockShape(variable, *block));
    if (op.GetBool("rows") != variable.push_rows ||
        (gradient != nullptr && gradient->is_sparse() && !variable.push_rows)) {
      fault(variable.push_rows ? "whole but pushed by rows" : "by rows but pushed whole");
    }
    if (const char* right = Name(map_.map->loss_reduction);
        map_.map->mode == Mode::kSync && op.GetString("reduction") != right) {
      fault(absl::StrCat("as a ", Quote(op.GetString("reduction")), " instead of a ", right));
    }
    const Positions& readers = main_[name].readers;
    if (readers.empty() || readers.back() < position) fault("but never used");
  }

  void CheckServe(int position) {
    const Block* block = ExpectOwnBlock(position);
    if (block == nullptr) return;
    ++counts_[block->id].serves;
    const std::string* served = main_.ExpectInput(position, "X");
    if (served != nullptr && *served != block->name) {
      main_.Fault("block ", BlockText(block->id), " is served from ", Quote(*served));
    }
    if (const int writer = main_[block->name].last_writer(); writer > position) {
      main_.Fault("block ", BlockText(block->id), " is served before ", main_.OpText(writer),
                  " has written it");
    }
  }

  void CheckScalars(int position) const {
    for (const std::string& name : main_.op(position).Outputs("Out")) {
      const auto sent = pushed_.scalars.find(name);
      if (sent == pushed_.scalars.end()) {
        main_.Fault("scalar ", Quote(name), " is received, but the trainer does not push it");
      } else if (sent->second != nullptr) {
        main_.ExpectTensor(name, DataTypeName(sent->second->dtype()), sent->second->shape());
      }
    }
  }

  void CheckOwnRate(int position) const {
    const Op& op = main_.op(position);
    const auto block = block_of_.find(op.Input("Param"));
    if (block == block_of_.end()) return;
    std::optional<double> rate;
    if (op.FindAttr(kOwnRateAttribute) != nullptr) rate = op.GetFloat(kOwnRateAttribute);
    if (rate == map_.VariableOf(block->second).own_rate) return;
    main_.Fault(main_.OpText(position), " and the map differ on the rate of block ",
                BlockText(block->second));
  }

  // As an update does that counts its own steps. The storage checks see that it does so only once.
  bool AdvancesCounter(int position, const std::string& name) const {
    const Usage& usage = main_[name];
    return usage.var != nullptr && usage.var->persistable() &&
           ElementCount(usage.var->shape()) == 1 &&
           std::ranges::binary_search(usage.readers, position);
  }

  // An op on part of a split variable may touch no other block, and its results are cut likewise.
  void FollowBlock(int position) {
    const Op& op = main_.op(position);
    int64_t first = -1;
    int64_t other = -1;
    const auto note = [&](const std::string& name) {
      const auto found = block_of_.find(name);
      if (found == block_of_.end() || found->second == first) return;
      (first < 0 ? first : other) = found->second;
    };
    ForEachArg(op.inputs, note);
    ForEachArg(op.outputs, note);
    if (first < 0) return;
    const auto is_split = [&](int64_t id) { return map_.VariableOf(id).blocks.size() > 1; };
    if (other >= 0 && (is_split(first) || is_split(other))) {
      return main_.Fault(main_.OpText(position), " mixes blocks ", BlockText(first), " and ",
                         BlockText(other));
    }
    if (!is_split(first) || op.type == kReduceOp) return;
    const absl::string_view suffix = BlockSuffix(map_.VariableOf(first), *map_.blocks[first].block);
    bool writes_block = false;
    ForEachArg(op.outputs,
               [&](const std::string& name) { writes_block |= absl::EndsWith(name, suffix); });
    ForEachArg(op.outputs, [&](const std::string& name) {
      if (absl::EndsWith(name, suffix)) {
        block_of_.emplace(name, first);
      } else if (!writes_block || !AdvancesCounter(position, name)) {
        main_.Fault(main_.OpText(position), " computes ", Quote(name), " from block ",
                    BlockText(first), " alone");
      }
    });
  }

  const MapIndex& map_;
  const Pushed& pushed_;
  const ProgramIndex& main_;
  int pserver_;
  BlockOf& block_of_;
  absl::flat_hash_map<int64_t, Counts> counts_;  // By block id.
};

}  // namespace

void VerifyStep(const MapIndex& map, const Pushed& pushed, const PserverPrograms& programs,
                BlockOf& block_of) {
  programs.main.ExpectOwnOpsAmong(kMainOps);
  programs.startup.ExpectOwnOpsAmong({});
  // With replicas an idle pserver too runs the ops that no block needs, and ends every stage.
  if (map.owned[programs.pserver].empty() && map.map->replicas == 1) {
    CheckIdle(programs.main, programs.pserver);
    CheckIdle(programs.startup, programs.pserver);
  }
  StepVerifier(map, pushed, programs, block_of).Run();
  CheckValuesExist(programs.main, /*persistables_exist=*/true);
  CheckValuesExist(programs.startup, /*persistables_exist=*/false);
}

}  // namespace blockmap::verify
