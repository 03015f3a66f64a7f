// Tells a training program and its startup program from the files that people mistake for them.
#pragma once

#include "absl/status/status.h"
#include "plan/program/program.h"

namespace blockmap {

// `startup` is null if none was given; it is only used to notice that the two are swapped.
absl::Status CheckIsTrainingProgram(const Program& main, const Program* startup);

absl::Status CheckIsStartupProgram(const Program& startup);

}  // namespace blockmap
