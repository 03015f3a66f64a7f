// Programs to and from bytes.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "plan/program/program.h"

namespace blockmap {

inline constexpr int64_t kMaxOpsAndVars = 20'000'000;
inline constexpr int kMaxOpBlocks = 1'000'000;
inline constexpr int kMaxNesting = 64;

// Reads PIR, or a ProgramDesc in binary or text form. The result has passed CheckStructure.
absl::StatusOr<Program> ParseProgram(absl::string_view bytes);
absl::StatusOr<Program> ReadProgram(const std::filesystem::path& path);

// PIR if it was read from that, and else the binary form. A plan stamp is written first, where
// StartsWithPlanStamp finds it.
std::string SerializeProgram(const Program& program);
bool StartsWithPlanStamp(absl::string_view bytes);

// What every walk over a program relies on: there is a top block, each other block has an earlier
// parent, each is run by at most one op of an earlier block, nesting is within kMaxNesting, and a
// block's variables have distinct UTF-8 names.
absl::Status CheckStructure(const Program& program);

}  // namespace blockmap
