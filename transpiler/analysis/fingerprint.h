#pragma once

#include <string>

#include "plan/program/program.h"

namespace blockmap {

// Identifies a model by its ops and variables. It leaves out call stacks and name scopes, and the
// order of variables, slots and attributes, which differs between two runs of one Paddle script.
// Checkpoints store it, so it must not change between releases.
std::string ModelFingerprint(const Program& main, const Program& startup);

}  // namespace blockmap
