// The rewrites, in the order in which the pipeline runs them. docs/programs.md defines what they
// emit.
#pragma once

#include <vector>

#include "plan/plan.h"
#include "plan/program/edit.h"
#include "transpiler/analysis/model.h"
#include "transpiler/analysis/slicing.h"

namespace blockmap {

// Makes each float32 master copy the variable that pservers serve, in place of its 16-bit
// parameter.
absl::Status ServeMasterWeights(const NameMaker& names, Model& model);

// Both take the op that TakeOutLossScaling has returned.
absl::Status CheckAllGradientsAreScaled(const Op& unscale, const Model& model);
void InsertUnscaling(Op unscale, Model& model);

// Writes the maths of the program's era into attributes, and advances beta powers in ops of their
// own. Afterwards no optimizer writes a scalar, so one may run on any number of blocks.
void StateOptimizerMaths(bool paddle2_or_later, Program& update);

// Does the same for the losses whose maths changed.
void StateLossMaths(Program& trainer);

// Restates sums and norms over a parameter's tensors as blockmap_reduce ops. Afterwards the ops
// that needed them act per element.
void ExposeReductions(const BlockMap& map, const NameMaker& names, Program& update);

// For async mode, where pservers do not wait for each other: totals that depend on nothing but the
// gradient are computed by the trainer and pushed with it.
void ReduceGradientsOnTrainer(const NameMaker& names, Model& model);

// For sync mode: gives the backward pass what it needs of the whole batch, if the loss is no plain
// mean or sum.
void WeighLoss(const NameMaker& names, Model& model);

// A pserver's share of the update and of its startup program, on block variables.
struct PserverShare {
  ProgramPair programs;
  std::vector<int> origins;     // For each op of the main program, its index in the whole update.
  std::vector<int> uncut_vars;  // The whole update's variables that it declares and are not cut.
};

// Repeats each parameter's ops for each of its blocks, on each of the block's owners. Every pserver
// also gets, once, the replicated ops that those depend on. The ones that no block needs go to
// pserver 0, or with replicas to every pserver.
std::vector<PserverShare> DistributeUpdate(const Slicing& slicing, const BlockMap& map);

// Lists every persistable of the model with its class.
std::vector<Persistable> ClassifyPersistables(const Model& model, const Slicing& slicing,
                                              const std::vector<PserverShare>& shares);

// Sorts each share by stage, and adds the ops that receive, exchange totals and serve.
std::vector<ProgramPair> ConnectPservers(const Model& model, const SlicedProgram& update,
                                         const std::vector<int>& stages,
                                         std::vector<PserverShare> shares);

// Pushes the scalars and pulls the parameters where the update stood, and pulls them at startup.
void InsertPulls(Model& model);

// Replaces each table that is pulled by rows with a compact one of the rows that the step needs.
void CompactTables(const NameMaker& names, Model& model);

// Pushes each gradient as early as is safe: after its last writer and the parameter's last reader.
void InsertPushes(const NameMaker& names, Model& model);

}  // namespace blockmap
