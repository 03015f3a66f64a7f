// Checks a finished plan against docs/programs.md or docs/fluid.md. It shares no logic with the
// passes that made the plan, so that a mistake in one is not repeated in the other. docs/verify.md
// lists the checks.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "plan/plan.h"

namespace blockmap {

// Checking stops here: one cause can put a fault in each of a million blocks.
inline constexpr size_t kMaxFaults = 100;

// The plan's faults, a sentence each; none if it is sound. Any value of `plan` is safe to pass.
std::vector<std::string> Verify(const Plan& plan);

struct Verdict {
  BlockMap map;  // Empty if it cannot be read.
  std::vector<std::string> faults;
};

// The same for a plan on disk, whose files must also be present and match their checksums.
absl::StatusOr<Verdict> VerifyFolder(const std::filesystem::path& folder);

}  // namespace blockmap
