// PIR to and from a Program, which is what the analysis, the passes and the verifier read.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "plan/pir/document.h"

namespace blockmap::pir {

// An op that has a signature becomes the ProgramDesc's op, with its constant operands as
// attributes. Any other keeps its name and says only what it reads and writes. The program has no
// sub-blocks, and no op has a role.
absl::StatusOr<Program> Raise(Document document);

// The JSON of a program that was raised. Its ops are written as they were read, in their new order.
// It follows these edits: lookups with other inputs, RenameInOp, declarations with another shape,
// added ops of blockmap's own, and an added `elementwise_mul`.
std::string Lower(const Program& program);

}  // namespace blockmap::pir
