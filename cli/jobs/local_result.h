#pragma once

#include "absl/status/statusor.h"
#include "launcher/local_job.h"

namespace blockmap::cli {

// Prints the summary of a job on this machine, or returns its failure. Dies of an interruption.
absl::Status ReportLocalResult(const absl::StatusOr<launcher::LocalResult>& result);

}  // namespace blockmap::cli
