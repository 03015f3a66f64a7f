// Holds back the files of --dump-dir until it is known that the command is not refused.
#pragma once

#include <filesystem>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "blockmap/transpile.h"

namespace blockmap {

// Calls `work` with options that dump into a temporary folder, and returns its status. The dumps
// then reach the folder that `options` names, unless that status is bad input. After any other
// failure they are what shows the fault.
absl::Status WithStagedDumps(const TranspileOptions& options,
                             absl::FunctionRef<absl::Status(const TranspileOptions&)> work);

}  // namespace blockmap
