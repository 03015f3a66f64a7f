#pragma once

#include "absl/status/statusor.h"
#include "launcher/local/local_job.h"

namespace blockmap::cli {

// A shell breaks off a script or a loop only if the command died of the signal.
void DieOf(int signal);

// Prints the summary of a job on this machine, or returns its failure. Dies of an interruption.
absl::Status ReportLocalResult(const absl::StatusOr<launcher::LocalResult>& result);

}  // namespace blockmap::cli
