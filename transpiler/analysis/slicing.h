// Works out which parts of the update follow which parameter's blocks, and what that asks of a
// layout.
#pragma once

#include <string>
#include <vector>

#include "plan/program/dataflow.h"
#include "transpiler/analysis/model.h"

namespace blockmap {

// One program's ops and variables by the parameter they belong to: an index into the map's
// variables, or kReplicated.
struct SlicedProgram {
  static constexpr int kReplicated = -1;

  explicit SlicedProgram(const Program& whole);

  const Program& program;
  Dataflow flow;
  std::vector<int> op_parameter;
  std::vector<int> var_parameter;
  std::vector<bool> var_is_cut;  // It has the parameter's shape, and so a piece for each block.
};

struct Constraint {
  int group = 0;             // Parameters with the same group must share a pserver.
  std::string whole_reason;  // Empty if the parameter may be split.
  // An op of its update also writes a scalar, so a pserver must run that op only once.
  bool one_block_per_pserver = false;
};

struct Slicing {
  SlicedProgram update;
  SlicedProgram startup;
  std::vector<Constraint> constraints;  // By parameter.
};

// `exchanges_totals` says whether pservers can add up a blockmap_reduce together. The result refers
// to `model`, whose update programs must outlive it unchanged.
Slicing SliceModel(const Model& model, bool exchanges_totals);

}  // namespace blockmap
