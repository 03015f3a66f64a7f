// The parts of Lower.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "transpiler/fluid/op_writer.h"
#include "transpiler/fluid/wiring.h"

namespace blockmap::fluid {

// A block that a pserver updates.
struct Owned {
  const Variable* variable;
  const Block* block;
  int lane;
};

// One step of a pserver, as a program whose top block may run in order. Each op has a lane: the
// group of tied parameters that it works on, or SlicedProgram::kReplicated.
struct Step {
  Program program;
  std::vector<int> lanes;
};

// Puts ahead of `update` the ops that make its gradients and fed values out of what the trainers
// `ranks` sent. In async mode they read it from the variables that KeptName names.
Step CompleteStep(const Wiring& wiring, int pserver, std::span<const Owned> owned,
                  const Step& update, std::span<const int> ranks);

// An async pserver has what it receives only while that message's block runs, so keeps a copy.
std::string KeptName(const Wiring& wiring, const std::string& sent);

// The program that serves `update`.
Program MakePserver(const Wiring& wiring, int pserver, std::span<const Owned> owned,
                    const Step& update);

// Replaces the lookups of tables that are pulled by rows, and makes their gradients sparse.
void LookUpRemotely(const Wiring& wiring, Model& model);

// Each trainer's programs, from a model whose lookups are already remote.
std::vector<ProgramPair> MakeTrainers(const Wiring& wiring, const Model& model);

// Seeds random initializers so that blocks differ and copies agree, and leaves only attributes
// that stock knows.
void SettleInitializers(const BlockMap& map, Program& trainer_startup,
                        std::vector<PserverShare>& shares);

}  // namespace blockmap::fluid
