// PIR does not say which ops make up the backward pass, nor which value is the loss.
#pragma once

#include "plan/program/program.h"

namespace blockmap {

// Finds both by data flow, and gives those ops the `op_role` that a ProgramDesc's have.
void MarkBackwardPass(Program& main);

}  // namespace blockmap
