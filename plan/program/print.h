// Programs as text for people, and for tests of passes. It cannot be read back.
#pragma once

#include <string>

#include "plan/program/program.h"

namespace blockmap {

// The Paddle version, any plan stamp, and each block with its variables and an op a line.
std::string ProgramText(const Program& program);

// "type(X=a, Y=[b, c]) -> (Out=d) {attr=value, ...}", with slots and attributes in the op's order.
// Leaves out empty slots and Paddle's bookkeeping attributes, and abbreviates long attributes.
std::string OpText(const Op& op);

}  // namespace blockmap
