// The limits and the form that every program keeps to.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "plan/program/program.h"

namespace blockmap {

inline constexpr int64_t kMaxOpsAndVars = 20'000'000;
inline constexpr int kMaxOpBlocks = 1'000'000;
inline constexpr int kMaxNesting = 64;

// What every walk over a program relies on: there is a top block, each other block has an earlier
// parent, each is run by at most one op of an earlier block, nesting is within kMaxNesting, and a
// block's variables have distinct UTF-8 names.
absl::Status CheckStructure(const Program& program);

}  // namespace blockmap
