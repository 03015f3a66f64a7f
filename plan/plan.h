// A finished plan in memory, and the vocabulary of its files. docs/programs.md defines the ops.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "blockmap/block_map.h"
#include "plan/program/program.h"

namespace blockmap {

struct ProgramPair {
  Program main;
  Program startup;
};

struct Plan {
  BlockMap map;
  std::vector<ProgramPair> trainers;  // One for all ranks, or for fluid-1.8 one a rank.
  std::vector<ProgramPair> pservers;
  // What it was made from, as bytes for Replan and RebuildPlan. Empty if it keeps no source.
  std::string source;
};

// The ops that native programs add to Paddle's.
inline constexpr const char* kPushOp = "blockmap_push";
inline constexpr const char* kPushRowsOp = "blockmap_push_rows";
inline constexpr const char* kPushScalarsOp = "blockmap_push_scalars";
inline constexpr const char* kPullOp = "blockmap_pull";
inline constexpr const char* kPullRowsOp = "blockmap_pull_rows";
inline constexpr const char* kSumOverTrainersOp = "blockmap_sum_over_trainers";
inline constexpr const char* kWidenOp = "blockmap_widen";
inline constexpr const char* kUnscaleOp = "blockmap_unscale";
inline constexpr const char* kRoundOp = "blockmap_round";
inline constexpr const char* kReceiveOp = "blockmap_receive";
inline constexpr const char* kReceiveScalarsOp = "blockmap_receive_scalars";
inline constexpr const char* kServeOp = "blockmap_serve";
inline constexpr const char* kReduceOp = "blockmap_reduce";
inline constexpr const char* kTotalsOp = "blockmap_totals";
inline constexpr const char* kLambDirectionOp = "blockmap_lamb_direction";
inline constexpr const char* kLambApplyOp = "blockmap_lamb_apply";

// The stems of a plan's program files. A startup program's stem ends in kStartupSuffix.
std::string TrainerStem(Target target, int rank);
std::string PserverStem(int pserver);
inline constexpr const char* kStartupSuffix = "_startup";

// Calls visit(stem, program) for every program of `plan`, which may be const or not.
template <typename AnyPlan, typename Visit>
void ForEachProgram(AnyPlan& plan, const Visit& visit) {
  const auto visit_pair = [&](const std::string& stem, auto& pair) {
    visit(stem, pair.main);
    visit(stem + kStartupSuffix, pair.startup);
  };
  for (int i = 0; i < std::ssize(plan.trainers); ++i) {
    visit_pair(TrainerStem(plan.map.target, i), plan.trainers[i]);
  }
  for (int j = 0; j < std::ssize(plan.pservers); ++j) visit_pair(PserverStem(j), plan.pservers[j]);
}

// Calls visit(pserver) for the block's first owner, and then for its replicas in order.
template <typename AnyBlock, typename Visit>
void ForEachOwner(const AnyBlock& block, const Visit& visit) {
  visit(block.pserver);
  for (const int replica : block.replicas) visit(replica);
}

// What the block's name adds to its variable's: ".block3", or "" for a whole variable. Everything
// that is cut with the variable takes the same suffix.
absl::string_view BlockSuffix(const Variable& variable, const Block& block);

// The variable's shape with the block's row count.
Shape BlockShape(const Variable& variable, const Block& block);

// What `map.fingerprint` must be.
std::string PlanFingerprint(const BlockMap& map);

// Sets the map's fingerprint, and stamps every program with it and with its own stem.
void StampPlan(Plan& plan);

// As the command line and block_map.json spell them.
const char* Name(Mode mode);
const char* Name(Policy policy);
const char* Name(Target target);
const char* Name(LossReduction reduction);
const char* Name(PersistableClass kind);

}  // namespace blockmap
