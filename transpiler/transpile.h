#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "blockmap/transpile.h"
#include "plan/plan.h"

namespace blockmap {

// Transpile, for a caller that wants the programs too.
absl::StatusOr<Plan> TranspileToPlan(const std::filesystem::path& main_program,
                                     const std::filesystem::path& startup_program,
                                     const TranspileOptions& options,
                                     const std::filesystem::path& out);

}  // namespace blockmap
