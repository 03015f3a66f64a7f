// Finds the logs in a folder that a job or its launcher has written.
#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "transpiler/report/input.h"
#include "transpiler/report/log_compare.h"

namespace blockmap {

// Whether it is a log, or a folder that is no plan.
bool HoldsLogs(const Input& input);

// For an input that holds logs.
absl::Status AddLogs(Input& input, LogComparison& logs);

}  // namespace blockmap
