// Plans for stock Paddle 1.8, and ways into their pservers' blocks.
#pragma once

#include <stdexcept>
#include <string>

#include "absl/strings/str_replace.h"
#include "tests/support/models.h"
#include "tests/support/plans.h"

namespace blockmap::test {

inline TranspileOptions ForFluid(int pservers, Mode mode = Mode::kSync, int trainers = 2) {
  TranspileOptions options = SmallBlocks(pservers, mode);
  options.target = Target::kFluid18;
  options.trainers = trainers;
  return options;
}

inline Plan FluidPlan(const std::string& fixture, const TranspileOptions& options = ForFluid(2)) {
  return VerifiedPlan(FixturePrograms(fixture), options).value();
}

inline Plan FluidPlan(const ModelSpec& spec, const TranspileOptions& options = ForFluid(2)) {
  return VerifiedPlan(ModelPrograms(spec), options).value();
}

// Gives every float32 tensor of both programs another type.
inline ProgramPair WithType(DataType dtype, ProgramPair programs) {
  for (Program* program : {&programs.main, &programs.startup}) {
    for (Var& var : program->top().vars) {
      if (!var.is_tensor() || var.dtype() != proto::VarType::FP32) continue;
      var = TensorVar(var.name, dtype, var.shape(), var.kind()).WithPersistable(var.persistable());
    }
  }
  return programs;
}

// The first op of `type`, in any block, that writes `out`. "" matches any op of that type.
inline Op& OpWriting(Program& program, const std::string& type, const std::string& out = "") {
  for (OpBlock& block : program.blocks) {
    for (Op& op : block.ops) {
      bool writes = out.empty();
      ForEachArg(op.outputs, [&](const std::string& name) { writes |= name == out; });
      if (op.type == type && writes) return op;
    }
  }
  throw std::out_of_range("no op " + type + " writes " + out);
}

inline Op& Serve(Plan& plan, int pserver) { return plan.pservers[pserver].main.top().ops.front(); }

// A Listing with the marker of derived names cut from "@blockmap." to "~".
inline std::string Brief(const OpBlock& block, const std::string& containing = "") {
  return absl::StrReplaceAll(Listing(block, containing), {{"@blockmap.", "~"}});
}

}  // namespace blockmap::test
